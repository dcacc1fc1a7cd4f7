"""Chooses one process set's transport for CUDA tensors, and launches its batches in their turn."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ringreduce.errors import RingreduceError, by_value, name_ranks
from ringreduce.settings import Settings
from ringreduce.transports import defaults
from ringreduce.transports.cuda import communicator, ipc, temporaries
from ringreduce.transports.cuda.alone import Alone
from ringreduce.transports.cuda.flight import Flight
from ringreduce.transports.cuda.gpu import DEVICE_STEP, Gpu
from ringreduce.transports.cuda.hierarchical import NcclAndRing
from ringreduce.transports.cuda.libraries import load_nccl
from ringreduce.transports.cuda.nccl import Nccl
from ringreduce.transports.cuda.staged import Staged
from ringreduce.transports.cuda.turns import Turns, largest
from ringreduce.transports.cuda.watch import Launch
from ringreduce.transports.pipeline import Pipeline
from ringreduce.transports.protocol import Transport, share
from ringreduce.transports.topology import Place, Topology
from ringreduce.transports.wire import Wire

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from ringreduce.transports.group import Group

log = logging.getLogger(__name__)

_CHOICE = "CUDA tensors use the %s transport among %d ranks"
_TURNS = Turns()
_SEGMENTS_PER_STEP = 8  # Where the ring's segment is set, steps follow it.


class Refused(RingreduceError):
    """Every rank raises it at the same point, so they are still in step."""


class Route:
    def __init__(
        self, group: Group, comm: Intracomm | None, places: Sequence[Place], settings: Settings
    ) -> None:
        self.transport: Transport | None = None  # Until the first CUDA tensor.
        self._group, self._comm, self._places, self._settings = group, comm, places, settings
        self._communicator: Any = None

    @contextmanager
    def launching(self, label: str, requests: dict[Flight, Any]) -> Iterator[None]:
        """Collective. The body queues the batch's work on our stream."""
        group, problem = self._group, None
        try:
            for flight in requests:
                gpu = flight.gpu()
            if size := sum(temporaries.needed(each.signature, f.stands_in) for f, each in requests.items()):
                gpu.reserve(size)
        except Exception as error:
            problem = error

        turn = _TURNS.take(tuple(group.ranks), lambda proposal: self._agree(problem, proposal))
        with turn, gpu.on_our_stream():
            if self.transport is None:
                self.transport = self._connect(gpu)
            launch = Launch(f"{label} on rank {group.job_rank}", dict(requests))
            gpu.watch.add(launch)
            try:
                for flight in requests:
                    flight.begin(launch)
                with gpu.timing(gpu.stream):
                    yield
            except Refused:
                raise
            except BaseException as error:
                gpu.watch.check()
                gpu.watch.abort(f"it was cut short by {error!r}")
                raise
            finally:
                launch.end = gpu.mark(gpu.stream)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Collective. If the body, which must be local, fails on any rank, all raise Refused."""
        problem = None
        try:
            yield
        except Exception as error:
            problem = error
        self._agree(problem, 0)

    def close(self) -> None:
        ending, self._communicator = self._communicator, None
        if ending is not None and Gpu.own is not None:
            communicator.end(Gpu.own, ending)

    def _agree(self, problem: Exception | None, number: int) -> int:
        """The largest of the ranks' numbers, unless one of them has a problem."""
        failed, number = largest(self._group.cpu, [problem is not None, number])
        if not failed:
            return number
        told = zip(self._group.ranks, self._gather(problem and _describe(problem)), strict=True)
        lines = (f"on {name_ranks(ranks)}: {text}" for text, ranks in by_value(told).items() if text)
        raise Refused("\n".join(lines)) from problem

    def _gather(self, value: object) -> list[Any]:
        return list(map(json.loads, self._group.allgather_bytes(json.dumps(value).encode())))

    def _connect(self, gpu: Gpu) -> Transport:
        group, settings = self._group, self._settings
        machine = Place.here("")  # Ranks that only count as being on different hosts can share a GPU.
        gpus = self._gather([machine.hostname, machine.machine, gpu.bus_id])
        cards = len({(boot, bus) for _, boot, bus in gpus})
        shared = cards < group.size
        step = share(_SEGMENTS_PER_STEP * settings.segment_bytes or DEVICE_STEP, 1)
        choice = settings.gpu_transport
        if choice == "auto":
            if group.size == 1:
                return Alone(gpu.memory)
            choice = "staged" if shared else "nccl"
            one_host = len({place.host for place in self._places}) == 1
            if (
                cards == 1
                and one_host
                and group.size <= ipc.MOST_RANKS
                and (near := self._open_ipc(gpu, step))
            ):
                log.info(_CHOICE, "ipc", group.size)
                return near
        log.info(_CHOICE, choice, group.size)

        if choice == "staged":
            with self.together():
                return Staged(gpu, group.cpu, group.rank, group.size, step)
        if shared:
            communicator.allow_shared_gpu(group.job_rank, len({(name, boot) for name, boot, _ in gpus}) == 1)
        topology = Topology((choice == "hierarchical" and place.host for place in self._places), group.rank)
        try:
            with self.together():
                unique_id = self._prepare(gpu, topology)
            unique_id = bytes.fromhex(self._gather(unique_id.hex())[topology.local_ranks[0]])
            with self.together():
                return self._start_nccl(gpu, topology, unique_id, step)
        except Refused:
            self.close()
            raise

    def _open_ipc(self, gpu: Gpu, step: int) -> Transport | None:
        """On all ranks or on none. Containers, MIG and WSL can each forbid it."""
        group = self._group
        try:
            with self.together():
                handles = ipc.offer(gpu)
            everyones = self._gather(handles)
            with self.together():
                transport = ipc.Ipc(gpu, group.cpu, everyones, group.rank, step)
        except Refused as refusal:
            if group.rank == 0:
                log.warning("CUDA IPC failed %s All ranks stage through pinned memory instead.", refusal)
            return None
        self._communicator = ipc.Peers()
        gpu.watch.guard(self._communicator)
        return transport

    @staticmethod
    def _prepare(gpu: Gpu, topology: Topology) -> bytes:
        """What can fail on one rank comes before NCCL's start, which waits for all."""
        nccl = load_nccl()
        _ = gpu.outbound, gpu.inbound
        return bytes(nccl.get_unique_id()) if topology.local_rank == 0 else b""

    def _start_nccl(self, gpu: Gpu, topology: Topology, unique_id: bytes, step: int) -> Transport:
        rank, size = topology.local_rank, len(topology.local_ranks)
        seconds = max(communicator.START_SECONDS, self._settings.start_timeout)
        self._communicator = communicator.start(gpu, unique_id, rank, size, seconds)
        gpu.watch.guard(self._communicator)
        local = Nccl(gpu, self._communicator, rank, size, step)
        if self._comm is None or len(topology.hosts) == 1:
            return local
        pipeline = Pipeline(Wire(self._comm), self._settings.segment_bytes or defaults.SEGMENT)
        return NcclAndRing(gpu, self._group.cpu, local, pipeline, topology, step)


def _describe(problem: Exception) -> str:
    if isinstance(problem, RingreduceError):
        return str(problem)
    if isinstance(problem, MemoryError) or "out of memory" in str(problem).lower():
        return (
            f"the GPU is out of memory ({problem}). Use smaller batches, or release what a framework "
            "has cached, as torch.cuda.empty_cache() does."
        )
    return f"the GPU cannot be used ({problem!r})."
