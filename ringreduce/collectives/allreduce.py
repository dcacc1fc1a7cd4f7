"""allreduce: every rank gets the reduction of all ranks' tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ringreduce._native import Buffer
from ringreduce.collectives import adasum, gradients, ops
from ringreduce.collectives.exact_average import ExactAverage
from ringreduce.collectives.framework import Description, Framework
from ringreduce.collectives.operands import SameShapeRequest, signature_of
from ringreduce.coordinator.signature import Signature
from ringreduce.dtypes import DTYPES
from ringreduce.transports.cuda.flight import Flight, Stream
from ringreduce.transports.group import Group
from ringreduce.transports.protocol import Memory, cut


class Allreduce(SameShapeRequest):
    collective = "allreduce"

    def __init__(
        self,
        framework: Framework,
        group: Group,
        tensors: Sequence[Any],
        op: int,
        prescale: float = 1.0,
        postscale: float = 1.0,
        in_place: bool = False,
        fusable: bool = False,
        purpose: str = "",
        wire: str = "",
    ) -> None:
        described = self._unpack(framework, tensors, in_place)
        self.signature = _signature(described, op, prescale, postscale, fusable, purpose, wire)
        self._make_results(tensors, in_place)

    @classmethod
    def run(cls, batch: Sequence[Allreduce], group: Group) -> None:
        signature = batch[0].signature
        for (dtype, device), indices in signature.kinds.items():
            transport = group.transport(device)
            if len(batch) == 1:
                source, target = batch[0].ready(dtype, indices, transport.memory)
            else:
                sources, targets = zip(
                    *[each.ready(dtype, indices, transport.memory) for each in batch], strict=True
                )
                source, target = Buffer.join(sources), Buffer.join(targets)
            if signature.op == "Adasum":
                sizes = [signature.sizes[index] for index in indices]
                for term, result in zip(cut(source, sizes), cut(target, sizes), strict=True):
                    adasum.allreduce(transport, term, result, DTYPES[dtype], group.rank, group.size)
                if signature.postscale != 1:
                    transport.memory.scale(target, target, ops.scaling(dtype, signature.postscale))
            elif how := ops.reduction(signature.op, dtype, group.size, signature.postscale, signature.wire):
                transport.allreduce(source, target, how)
            else:
                ExactAverage(transport, dtype, group.size, signature.postscale).allreduce(source, target)
        for request in batch:
            request.write_back()

    def gradient_rule(self, group: Group) -> gradients.Rule | None:
        return None if self._in_place else ops.with_reduction(gradients.allreduce, self.signature)

    def ready(self, dtype: str, indices: list[int], memory: Memory) -> tuple[Buffer, Buffer]:
        """This rank's terms, and where the result goes."""
        source, target = self.buffers(indices)
        if self.signature.prescale == 1:
            return source, target
        memory.scale(target, source, ops.scaling(dtype, self.signature.prescale))
        return target, target


class RepeatedAllreduce(Allreduce):
    """In place, on tensors that the caller knows to fit an earlier signature and not to overlap."""

    _in_place = True

    def __init__(
        self, signature: Signature, tensors: list[Any], addresses: list[int], streams: Sequence[Stream]
    ) -> None:
        self.signature, self.result = signature, tensors
        self.sources = self.targets = addresses
        if streams:
            self.flight = Flight(streams)

    def write_back(self) -> None:
        pass


class AbsentAllreduce(Allreduce):
    """What a rank that has joined contributes."""

    def __init__(self, signature: Signature, device: int) -> None:
        self.signature = signature
        if any(kind == "cuda" for _, kind in signature.kinds):
            self.flight = Flight((), device)

    def ready(self, dtype: str, indices: list[int], memory: Memory) -> tuple[Buffer, Buffer]:
        count = sum(self.signature.sizes[index] for index in indices) // DTYPES[dtype].size
        element = memory.arrays.asarray(ops.neutral(self.signature.op, DTYPES[dtype]))
        self._terms = memory.arrays.tile(element, count)
        return memory.buffer(self._terms), memory.buffer(self._terms)


@functools.lru_cache(maxsize=4096)
def _signature(
    described: tuple[Description, ...],
    op: int,
    prescale: float,
    postscale: float,
    fusable: bool,
    purpose: str,
    wire: str,
) -> Signature:
    name, prescale, postscale = ops.check(op, prescale, postscale, (dtype for dtype, _, _ in described))
    details = {"op": name, "prescale": prescale, "postscale": postscale, "purpose": purpose, "wire": wire}
    return signature_of(
        "allreduce", described, joinable=True, fusable=fusable and name != "Adasum", **details
    )
