"""NCCL inside each host, and the ring through pinned memory between hosts."""

from __future__ import annotations

from collections.abc import Sequence

from ringreduce._native import Buffer, Reduction
from ringreduce.transports.cuda.gpu import Gpu
from ringreduce.transports.cuda.nccl import Nccl
from ringreduce.transports.cuda.staged import Staged
from ringreduce.transports.pipeline import Pipeline
from ringreduce.transports.protocol import EMPTY, Transport, cut, share, weight
from ringreduce.transports.ring import Ring
from ringreduce.transports.topology import Topology


class NcclAndRing(Staged):
    """A lane is a ring of one rank per host, as on the CPU. Alltoall has no use for them."""

    def __init__(
        self, gpu: Gpu, cpu: Transport, local: Nccl, pipeline: Pipeline, topology: Topology, most_bytes: int
    ) -> None:
        sizes = [len(ranks) for ranks in topology.hosts]
        super().__init__(gpu, cpu, topology.rank, sum(sizes), most_bytes)
        self._local, self._topology = local, topology
        self._relay = gpu.relay
        self._relayed_per_host = share(min(most_bytes, gpu.relay.size), len(sizes))
        self._equal_hosts = min(sizes) == max(sizes)
        self._lanes = min(sizes)
        ring = Ring(pipeline, topology.lane(local.rank % self._lanes), topology.host, sizes)
        self._between_hosts = Staged(gpu, ring, topology.host, len(sizes), most_bytes)

    def allreduce(self, source: Buffer, target: Buffer, how: Reduction) -> None:
        terms, results = self._by_lane(source, how.element_size), self._by_lane(target, how.element_size)
        own = results[self._local.rank]
        self._reduce_locally(terms, own, how)
        self._between_hosts.allreduce(own, own, how)
        self._local.allgather(own, results)

    def reducescatter(self, parts: Sequence[Buffer], target: Buffer, how: Reduction) -> None:
        """Each lane reduces the parts of its own ranks, so every rank has to be in one."""
        if not self._equal_hosts:
            return super().reducescatter(parts, target, how)
        step = self._relayed_per_host
        for at in range(0, max(part.size for part in parts), step):
            lanes = [[parts[r].slice(at, step) for r in self._topology.lane(i)] for i in range(self._lanes)]
            partials = cut(self._relay, (piece.size for piece in lanes[self._local.rank]))
            self._reduce_locally(list(map(Buffer.join, lanes)), Buffer.join(partials), how)
            self._between_hosts.reducescatter(partials, target.slice(at, step), how)

    def allgather(self, source: Buffer, parts: Sequence[Buffer]) -> None:
        local, topology = self._local, self._topology
        local.allgather(source, [parts[rank] for rank in topology.local_ranks])
        by_host = [self._by_lane(Buffer.join([parts[r] for r in ranks])) for ranks in topology.hosts]
        in_own_lane = [lanes[local.rank] for lanes in by_host]
        self._between_hosts.allgather(in_own_lane[topology.host], in_own_lane)
        del by_host[topology.host]
        arrived = list(map(Buffer.join, zip(*by_host, strict=True)))
        local.allgather(arrived[local.rank], arrived)

    def broadcast(self, data: Buffer, root: int) -> None:
        local, topology = self._local, self._topology
        origin, lanes = topology.host_of[root], self._by_lane(data)
        if origin == topology.host:
            local.broadcast(data, topology.local_ranks.index(root))
        self._between_hosts.broadcast(lanes[local.rank], origin)
        if origin != topology.host:
            local.allgather(lanes[local.rank], lanes)

    def _reduce_locally(self, parts: Sequence[Buffer], target: Buffer, how: Reduction) -> None:
        """At full width: only the bytes between hosts are dear."""
        inside = Reduction(how.element, how.operation, weight(how, self._local.size), 1)
        self._local.reducescatter(parts, target, inside)

    def _by_lane(self, buffer: Buffer, element_size: int = 1) -> list[Buffer]:
        """A part for each local rank. Those beyond the lanes get nothing."""
        return buffer.split(self._lanes, element_size) + [EMPTY] * (self._local.size - self._lanes)
