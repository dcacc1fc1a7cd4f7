"""reducescatter: each rank gets its share of the rows of the reduction. The first ranks get any extra."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ringreduce._native import Buffer
from ringreduce.collectives import ops
from ringreduce.collectives.exact_average import ExactAverage
from ringreduce.collectives.framework import Framework
from ringreduce.collectives.operands import TensorRequest, rows_of, signature_of
from ringreduce.transports.group import Group
from ringreduce.transports.protocol import EMPTY


class Reducescatter(TensorRequest):
    collective = "reducescatter"

    def __init__(
        self,
        framework: Framework,
        group: Group,
        tensors: Sequence[Any],
        op: int,
        prescale: float = 1.0,
        postscale: float = 1.0,
    ) -> None:
        described = self._unpack(framework, tensors, writable=False)
        name, prescale, postscale = ops.check(op, prescale, postscale, (dtype for dtype, _, _ in described))
        self.signature = signature_of(
            self.collective, described, op=name, prescale=prescale, postscale=postscale
        )
        self.result, self._targets = [], []
        for dense, description in zip(self._inputs, described, strict=True):
            share, extra = divmod(rows_of(description), group.size)
            result, address = framework.allocate(dense, (share + (group.rank < extra), *description[1][1:]))
            self.result.append(result)
            self._targets.append(address)

    @classmethod
    def run(cls, batch: Sequence[Reducescatter], group: Group) -> None:
        (request,) = batch
        signature = request.signature
        for (dtype, device), indices in signature.kinds.items():
            transport = group.transport(device)
            shares = [request._shares(index, group.size) for index in indices]
            parts = list(map(Buffer.join, zip(*shares, strict=True)))
            target = Buffer(
                [request._targets[i] for i in indices], [each[group.rank].size for each in shares]
            )
            if signature.prescale != 1:
                scaled = [transport.memory.arrays.empty(part.size, "uint8") for part in parts]
                originals, parts = parts, list(map(transport.memory.buffer, scaled))
                for part, original in zip(parts, originals, strict=True):
                    transport.memory.scale(part, original, ops.scaling(dtype, signature.prescale))
            if how := ops.reduction(signature.op, dtype, group.size, signature.postscale):
                transport.reducescatter(parts, target, how)
            else:
                average = ExactAverage(transport, dtype, group.size, signature.postscale)
                average.reducescatter(parts, target, group.rank)

    def _shares(self, index: int, ranks: int) -> list[Buffer]:
        size, rows = self.signature.sizes[index], self.signature.tensors[index].shape[0]
        return Buffer.at(self.sources[index], size).split(ranks, size // rows) if size else [EMPTY] * ranks
