"""The ranks of one process set, with the transports that their topology calls for."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringreduce.errors import RingreduceError
from ringreduce.settings import Settings
from ringreduce.transports import defaults
from ringreduce.transports.consensus import Consensus, Dissemination
from ringreduce.transports.cuda.route import Route
from ringreduce.transports.defaults import Choice
from ringreduce.transports.hierarchical import Hierarchical
from ringreduce.transports.host_memory import HOST
from ringreduce.transports.pipeline import Pipeline
from ringreduce.transports.protocol import Transport, cut
from ringreduce.transports.ring import Ring
from ringreduce.transports.shared_memory import Segment, SharedMemory
from ringreduce.transports.topology import Place, Topology
from ringreduce.transports.wire import Wire

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

log = logging.getLogger(__name__)


Gather = Callable[[str], list[str]]


class Way(NamedTuple):
    """How CPU tensors travel under some settings."""

    settings: Settings
    choice: Choice
    transport: Transport
    local: SharedMemory
    topology: Topology

    @classmethod
    def alone(cls) -> Way:
        local = SharedMemory.alone()
        return cls(Settings(), Choice("shared_memory", 0, 0), local, local, Topology([0], 0))


class _NoSharedMemory(Exception):
    """Every rank raises it."""


class Group:
    def __init__(self, ranks: Sequence[int], job_rank: int) -> None:
        self.ranks = ranks  # In the job. Everywhere else in the transports, a rank is an index into this.
        self.size = len(ranks)
        self.rank = ranks.index(job_rank)
        self.job_rank = job_rank
        self.connected = False
        self.on_leaving: list[Callable[[], None]] = []
        self._segments: weakref.WeakSet[SharedMemory] = weakref.WeakSet()  # A peer may wait in any of them.

    def connect(self, comm: Intracomm | None, places: Sequence[Place], settings: Settings) -> None:
        """Collective. Takes over `comm`, which a group of one does without."""
        self._places = places
        self._cores = len(frozenset().union(*(place.cores for place in places)))
        self.gpu = Route(self, comm, places, settings)
        if comm is None or self.size == 1:
            self.adopt(Way.alone())
        else:
            self._wire = Wire(comm)
            self.adopt(self._first_way(comm, settings))
        self._comm, self.connected = comm, True

    def prepare(self, settings: Settings) -> Way | None:
        """Collective, between transfers: a second way beside the one in use. None if memory is lacking."""
        try:
            return self._build(settings, self._allgather_text)
        except _NoSharedMemory as problem:
            if self.rank == 0:
                log.warning("%s. That candidate is not tried.", problem)
            return None

    def adopt(self, way: Way) -> None:
        """Collective, between transfers. Votes go the new way too, so that nothing holds on to the old."""
        self.way = way
        self.cpu: Transport = way.transport
        topology, several_hosts = way.topology, len(way.topology.hosts) > 1
        leads = several_hosts and way.local.rank == 0
        between_hosts = Dissemination(self._wire, topology.lane(0), topology.host) if leads else None
        self.consensus = Consensus(way.local, between_hosts, several_hosts)
        if several_hosts or way.local.size > 1:
            self.consensus.rehearse()
            log.info("CPU tensors use %s among %d ranks", type(self.cpu).__name__, self.size)

    def transport(self, device: str) -> Transport:
        """A CUDA tensor's is there only inside `gpu.launching`."""
        if device == "cpu":
            return self.cpu
        assert self.gpu.transport is not None
        return self.gpu.transport

    @property
    def uses_network(self) -> bool:
        return self.connected and self.way.choice.transport != "shared_memory"

    def gains_from_overlap(self, threads_per_rank: int) -> bool:
        """Shared memory is all work for the processor, which only an idle core can do on the side."""
        return self.uses_network or self._cores > self.size * threads_per_rank

    def allgather_counts(self, counts: Sequence[int]) -> NDArray[np.int64]:
        """One row for each rank."""
        own, everyones = np.array(counts, np.int64), np.empty((self.size, len(counts)), np.int64)
        self.cpu.allgather(HOST.buffer(own), HOST.buffer(everyones).split(self.size, own.itemsize))
        return everyones

    def allgather_bytes(self, message: bytes) -> list[bytes]:
        sizes = self.allgather_counts([len(message)])[:, 0]
        own, everyones = np.frombuffer(message, np.uint8), np.empty(sizes.sum(), np.uint8)
        self.cpu.allgather(HOST.buffer(own), cut(HOST.buffer(everyones), sizes.tolist()))
        return [part.tobytes() for part in np.split(everyones, sizes.cumsum()[:-1])]

    def leave(self, culprit: int) -> None:
        if not self.connected:
            return
        if self._comm and Wire.usable():
            self.consensus.leave(culprit)
            for segment in self._segments:
                segment.leave(culprit)
            self._comm.Free()
        self.gpu.close()
        while self.on_leaving:
            self.on_leaving.pop(0)()

    def release(self) -> None:
        """After leave(). Frees the transports' memory now: optimizers and handles may keep the group."""
        self.adopt(Way.alone())

    def _first_way(self, comm: Intracomm, settings: Settings) -> Way:
        try:
            return self._build(settings, comm.allgather)
        except _NoSharedMemory as problem:
            if settings.transport != "auto":
                raise RingreduceError(f"{problem}. Set RINGREDUCE_TRANSPORT=ring to do without.") from None
            if self.rank == 0:
                log.warning("%s. All ranks use the ring instead, which is slower inside a host.", problem)
        return self._build(replace(settings, transport="ring"), comm.allgather)

    def _build(self, settings: Settings, gather: Gather) -> Way:
        choice = defaults.choose(self._places, settings)
        if choice.transport == "ring":
            pipeline = Pipeline(self._wire, choice.segment_bytes)
            ring = Ring(pipeline, range(self.size), self.rank, [1] * self.size)
            return Way(settings, choice, ring, SharedMemory.alone(), Topology(range(self.size), self.rank))
        topology = Topology((place.container for place in self._places), self.rank)
        if choice.transport == "shared_memory" and len(topology.hosts) > 1:
            names = ", ".join(self._places[leader].hostname for leader in topology.lane(0))
            raise RingreduceError(
                f"RINGREDUCE_TRANSPORT=shared_memory needs all ranks on one host, but they are on {names}. "
                "Leave it unset to use shared memory inside each host and the ring between them."
            )
        if self.connected and choice.slot_bytes == self.way.choice.slot_bytes:
            local = self.way.local
        else:
            local = self._share_memory(topology, choice.slot_bytes, gather)
        if choice.transport == "shared_memory":
            return Way(settings, choice, local, local, topology)
        both = Hierarchical(local, Pipeline(self._wire, choice.segment_bytes), topology)
        return Way(settings, choice, both, local, topology)

    def _share_memory(self, topology: Topology, slot_bytes: int, gather: Gather) -> SharedMemory:
        path, problem, local = "", "", None
        with closing(Segment(len(topology.local_ranks), slot_bytes)) as segment:
            try:
                path = segment.create() if topology.local_rank == 0 else ""
            except OSError as error:
                problem = str(error)
            path = gather(path)[topology.local_ranks[0]]
            try:
                if path:
                    self._segments.add(local := segment.attach(path, topology.local_rank))
            except OSError as error:
                problem = str(error)
            reports = gather(problem and f"rank {self.job_rank} cannot use shared memory: {problem}")
        if any(reports) or local is None:
            raise _NoSharedMemory(next(filter(None, reports)))
        return local

    def _allgather_text(self, text: str) -> list[str]:
        return [each.decode() for each in self.allgather_bytes(text.encode(errors="replace"))]
