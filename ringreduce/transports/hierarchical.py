"""Shared memory inside each host and the ring between hosts, so that each host sends as little as it can."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from ringreduce._native import Buffer, Reduction
from ringreduce.transports.host_memory import HOST, Scratch
from ringreduce.transports.pipeline import Pipeline, Task, Track
from ringreduce.transports.protocol import EMPTY, cut, partial, share
from ringreduce.transports.ring import Ring, swap
from ringreduce.transports.shared_memory import SharedMemory
from ringreduce.transports.topology import Topology

_STAGED_SEGMENTS = 32  # What a reducescatter holds between its stages.


class Hierarchical:
    """A lane is a ring of one rank per host. There are as many as the smallest host has ranks."""

    memory = HOST

    def __init__(self, local: SharedMemory, pipeline: Pipeline, topology: Topology) -> None:
        self._local = local
        self._pipeline = pipeline
        self._topology = topology
        self._leads = local.rank == 0
        sizes = [len(ranks) for ranks in topology.hosts]
        self._lanes = min(sizes)
        # A rank beyond the lanes never has anything to send, but keeps step with those that do.
        self._ring = Ring(pipeline, topology.lane(local.rank % self._lanes), topology.host, sizes)
        self._staged_per_rank = share(_STAGED_SEGMENTS * pipeline.segment_bytes, sum(sizes))
        self._staging = Scratch(self._staged_per_rank * sum(sizes))

    def allreduce(self, source: Buffer, target: Buffer, how: Reduction) -> None:
        if self._ring.is_small(source.size, how):
            self._reduce_to_leader(source, target, how)
            if self._leads:
                self._ring.allreduce(target, target, how)
            return self._local.broadcast(target, 0)

        local, block = self._local, self._lanes * self._ring.block_bytes
        travelling: deque[list[Buffer]] = deque()

        def by_lane(buffer: Buffer, at: int) -> list[Buffer]:
            return self._padded(buffer.slice(at, block).split(self._lanes, how.element_size))

        def reduced_locally() -> Iterator[Callable[[Track], Task]]:
            for at in range(0, source.size, block):
                travelling.append(by_lane(target, at))
                own = travelling[-1][local.rank]
                local.reducescatter(by_lane(source, at), own, partial(how, local.size))
                yield self._ring.allreduce_block(own, own, how)

        for _ in self._pipeline.stream(reduced_locally()):
            results = travelling.popleft()
            local.allgather(results[local.rank], results)

    def reducescatter(self, parts: Sequence[Buffer], target: Buffer, how: Reduction) -> None:
        step = self._staged_per_rank
        for at in range(0, max(part.size for part in parts), step):
            pieces = [part.slice(at, step) for part in parts]
            by_host = self._by_host(pieces)
            self._reduce_to_leader(Buffer.join(by_host), self._staging.buffer, how)
            results = self._padded([])
            if self._leads:
                staged = cut(self._staging.buffer, (each.size for each in by_host))
                ours = staged[self._topology.host]
                self._ring.reducescatter(staged, ours, how)
                results = cut(ours, (piece.size for piece in self._own_host(pieces)))
            self._local.alltoall(results, self._padded([target.slice(at, step)]))

    def allgather(self, source: Buffer, parts: Sequence[Buffer]) -> None:
        self._local.allgather(source, self._own_host(parts))
        by_host = self._by_host(parts)
        if self._leads:
            self._ring.allgather(by_host[self._topology.host], by_host)
        del by_host[self._topology.host]
        self._local.broadcast(Buffer.join(by_host), 0)

    def broadcast(self, data: Buffer, root: int) -> None:
        origin = self._topology.host_of[root]
        if origin == self._topology.host:
            self._local.broadcast(data, self._topology.local_ranks.index(root))
        if self._leads:
            self._ring.broadcast(data, origin)
        if origin != self._topology.host:
            self._local.broadcast(data, 0)

    def alltoall(self, outgoing: Sequence[Buffer], incoming: Sequence[Buffer]) -> None:
        self._local.alltoall(self._own_host(outgoing), self._own_host(incoming))
        hosts, host = self._topology.hosts, self._topology.host
        remote = [rank for ranks in hosts[host + 1 :] + hosts[:host] for rank in ranks]
        swap(self._pipeline.wire, [(rank, outgoing[rank], incoming[rank]) for rank in remote])

    def _reduce_to_leader(self, source: Buffer, target: Buffer, how: Reduction) -> None:
        own = target.slice(0, source.size) if self._leads else EMPTY
        self._local.reducescatter(self._padded([source]), own, partial(how, self._local.size))

    def _padded(self, parts: list[Buffer]) -> list[Buffer]:
        return parts + [EMPTY] * (self._local.size - len(parts))

    def _own_host(self, parts: Sequence[Buffer]) -> list[Buffer]:
        return [parts[rank] for rank in self._topology.local_ranks]

    def _by_host(self, parts: Sequence[Buffer]) -> list[Buffer]:
        return [Buffer.join([parts[rank] for rank in ranks]) for ranks in self._topology.hosts]
