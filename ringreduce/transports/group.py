"""The ranks of one process set, with the transports that their topology calls for."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ringreduce.errors import RingreduceError
from ringreduce.settings import Settings
from ringreduce.transports.consensus import Consensus, Dissemination
from ringreduce.transports.cuda.route import Route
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


class Group:
    def __init__(self, ranks: Sequence[int], job_rank: int) -> None:
        self.ranks = ranks  # In the job. Everywhere else in the transports, a rank is an index into this.
        self.size = len(ranks)
        self.rank = ranks.index(job_rank)
        self.job_rank = job_rank
        self.connected = False

    def connect(self, comm: Intracomm | None, places: Sequence[Place], settings: Settings) -> None:
        """Collective. Takes over `comm`, which a group of one does without."""
        self._choose_transports(comm, places, settings)
        self._comm, self.connected = comm, True
        self._cores = len(frozenset().union(*(place.cores for place in places)))

    def _choose_transports(self, comm: Intracomm | None, places: Sequence[Place], settings: Settings) -> None:
        self.gpu = Route(self, comm, places, settings)
        self.cpu: Transport
        if comm is None or self.size == 1:
            self.cpu = local = SharedMemory.alone()
            self.consensus = Consensus(local, None, several_hosts=False)
            return

        local, topology = self._share_memory(comm, places, settings)
        several_hosts = len(topology.hosts) > 1
        wire = Wire(comm)
        leads = several_hosts and local.rank == 0
        between_hosts = Dissemination(wire, topology.lane(0), topology.host) if leads else None
        self.consensus = Consensus(local, between_hosts, several_hosts)
        if not several_hosts:
            self.cpu = local
        elif len(topology.hosts) == self.size and settings.transport != "hierarchical":
            self.cpu = Ring(
                Pipeline(wire, settings.segment_bytes), range(self.size), self.rank, [1] * self.size
            )
        else:
            self.cpu = Hierarchical(local, Pipeline(wire, settings.segment_bytes), topology)
        self.consensus.rehearse()
        log.info("CPU tensors use %s among %d ranks", type(self.cpu).__name__, self.size)

    def transport(self, device: str) -> Transport:
        """A CUDA tensor's is there only inside `gpu.launching`."""
        if device == "cpu":
            return self.cpu
        assert self.gpu.transport is not None
        return self.gpu.transport

    def gains_from_overlap(self, threads_per_rank: int) -> bool:
        """Shared memory is all work for the processor, which only an idle core can do on the side."""
        return not isinstance(self.cpu, SharedMemory) or self._cores > self.size * threads_per_rank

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
            self._comm.Free()
        self.gpu.close()

    def release(self) -> None:
        """After leave(). Frees the transports' memory now: optimizers and handles may keep the group."""
        self.cpu = alone = SharedMemory.alone()
        self.consensus = Consensus(alone, None, several_hosts=False)

    def _share_memory(
        self, comm: Intracomm, places: Sequence[Place], settings: Settings
    ) -> tuple[SharedMemory, Topology]:
        apart = SharedMemory.alone(), Topology(range(self.size), self.rank)
        if settings.transport == "ring":
            return apart
        topology = Topology((place.container for place in places), self.rank)
        if settings.transport == "shared_memory" and len(topology.hosts) > 1:
            names = ", ".join(places[leader].hostname for leader in topology.lane(0))
            raise RingreduceError(
                f"RINGREDUCE_TRANSPORT=shared_memory needs all ranks on one host, but they are on {names}. "
                "Leave it unset to use shared memory inside each host and the ring between them."
            )

        path = problem = None
        with closing(Segment(len(topology.local_ranks), settings.slot_bytes)) as segment:
            try:
                path = segment.create() if topology.local_rank == 0 else None
            except OSError as error:
                problem = error
            path = comm.allgather(path)[topology.local_ranks[0]]
            try:
                local = segment.attach(path, topology.local_rank) if path else None
            except OSError as error:
                problem = error
            reports = comm.allgather(problem and f"rank {self.job_rank} cannot use shared memory: {problem}")
        report = next(filter(None, reports), None)
        if report is None and local is not None:
            return local, topology
        if settings.transport != "auto":
            raise RingreduceError(f"{report}. Set RINGREDUCE_TRANSPORT=ring to do without.")
        if self.rank == 0:
            log.warning("%s. All ranks use the ring instead, which is slower inside a host.", report)
        return apart
