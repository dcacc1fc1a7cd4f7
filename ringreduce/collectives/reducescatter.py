"""reducescatter: each rank gets its share of the rows of the reduction. The first ranks get any extra."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ringreduce._native import Buffer
from ringreduce.collectives import gradients, ops
from ringreduce.collectives.exact_average import ExactAverage
from ringreduce.collectives.framework import Description, Framework
from ringreduce.collectives.operands import TensorRequest, rows_of, signature_of
from ringreduce.errors import RingreduceError
from ringreduce.transports.group import Group
from ringreduce.transports.protocol import EMPTY


class Reducescatter(TensorRequest):
    collective = "reducescatter"
    _root: int | None = None

    def __init__(
        self,
        framework: Framework,
        group: Group,
        tensors: Sequence[Any],
        op: int,
        prescale: float = 1.0,
        postscale: float = 1.0,
        wire: str = "",
    ) -> None:
        described = self._unpack(framework, tensors, writable=False)
        name, prescale, postscale = ops.check(op, prescale, postscale, (dtype for dtype, _, _ in described))
        if name == "Adasum":
            raise RingreduceError(
                f"{self.collective} on rank {group.job_rank}: Adasum works with allreduce only."
            )
        details = {"op": name, "prescale": prescale, "postscale": postscale, "wire": wire, "root": self._root}
        self.signature = signature_of(self.collective, described, **details)
        self.result, self._targets = [], []
        for dense, description in zip(self._inputs, described, strict=True):
            result, address = framework.allocate(dense, self._own_shape(description, group))
            self.result.append(result)
            self._targets.append(address)

    def gradient_rule(self, group: Group) -> gradients.Rule | None:
        return ops.with_reduction(gradients.reducescatter, self.signature)

    @classmethod
    def run(cls, batch: Sequence[Reducescatter], group: Group) -> None:
        (request,) = batch
        signature = request.signature
        for (dtype, device), indices in signature.kinds.items():
            transport = group.transport(device)
            shares = [request._shares(index, group) for index in indices]
            parts = list(map(Buffer.join, zip(*shares, strict=True)))
            target = Buffer(
                [request._targets[i] for i in indices], [each[group.rank].size for each in shares]
            )
            if signature.prescale != 1:
                scaled = [transport.memory.arrays.empty(part.size, "uint8") for part in parts]
                originals, parts = parts, list(map(transport.memory.buffer, scaled))
                for part, original in zip(parts, originals, strict=True):
                    transport.memory.scale(part, original, ops.scaling(dtype, signature.prescale))
            if how := ops.reduction(signature.op, dtype, group.size, signature.postscale, signature.wire):
                transport.reducescatter(parts, target, how)
            else:
                average = ExactAverage(transport, dtype, group.size, signature.postscale)
                average.reducescatter(parts, target, group.rank)

    def _own_shape(self, description: Description, group: Group) -> Sequence[int]:
        share, extra = divmod(rows_of(description), group.size)
        return share + (group.rank < extra), *description[1][1:]

    def _shares(self, index: int, group: Group) -> list[Buffer]:
        size, rows = self.signature.sizes[index], self.signature.tensors[index].shape[0]
        return (
            Buffer.at(self.sources[index], size).split(group.size, size // rows)
            if size
            else [EMPTY] * group.size
        )
