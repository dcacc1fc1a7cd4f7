"""NCCL inside each host, and the ring through pinned memory between hosts."""

from __future__ import annotations

from ringreduce._native import Buffer, Reduction
from ringreduce.transports.cuda.gpu import Gpu
from ringreduce.transports.cuda.nccl import Nccl
from ringreduce.transports.cuda.staged import Staged
from ringreduce.transports.pipeline import Pipeline
from ringreduce.transports.protocol import EMPTY, Transport, partial
from ringreduce.transports.ring import Ring
from ringreduce.transports.topology import Topology


class NcclAndRing(Staged):
    """For allreduce, in lanes as on the CPU. The other collectives are staged."""

    def __init__(
        self, gpu: Gpu, cpu: Transport, local: Nccl, pipeline: Pipeline, topology: Topology, most_bytes: int
    ) -> None:
        sizes = [len(ranks) for ranks in topology.hosts]
        super().__init__(gpu, cpu, topology.rank, sum(sizes), most_bytes)
        self._local = local
        self._lanes = min(sizes)
        ring = Ring(pipeline, topology.lane(local.rank % self._lanes), topology.host, sizes)
        self._between_hosts = Staged(gpu, ring, topology.host, len(sizes), most_bytes)

    def allreduce(self, source: Buffer, target: Buffer, how: Reduction) -> None:
        local = self._local
        beyond_the_lanes = [EMPTY] * (local.size - self._lanes)
        terms, results = (
            each.split(self._lanes, how.element_size) + beyond_the_lanes for each in (source, target)
        )
        own = results[local.rank]
        local.reducescatter(terms, own, partial(how, local.size))
        self._between_hosts.allreduce(own, own, how)
        local.allgather(own, results)
