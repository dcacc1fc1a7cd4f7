"""reducescatter: each rank gets its share of the rows of the reduction. The first ranks get any extra."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from ringreduce._native import Buffer
from ringreduce.collectives import gradients, ops
from ringreduce.collectives.exact_average import ExactAverage
from ringreduce.collectives.framework import Description, Framework
from ringreduce.collectives.operands import (
    SOURCES,
    TARGETS,
    TensorRequest,
    flat,
    reduction_signature,
    rows_of,
)
from ringreduce.errors import RingreduceError
from ringreduce.transports.group import Group

_ROWS, _ROW_SIZES = attrgetter("_rows"), attrgetter("_row_sizes")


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
        fusable: bool = False,
    ) -> None:
        described = self._unpack(framework, tensors, writable=False)
        if op == ops.ReduceOp.Adasum:
            raise RingreduceError(
                f"{self.collective} on rank {group.job_rank}: Adasum works with allreduce only."
            )
        how = op, float(prescale), float(postscale), wire, fusable
        self.signature = reduction_signature(self.collective, described, *how, root=self._root)
        self.result, self.targets, self._rows, self._row_sizes = [], [], [], []
        for dense, description, size in zip(self._inputs, described, self.signature.sizes, strict=True):
            shape, rows = self._deal(description, group)
            result, address = framework.allocate(dense, shape)
            self.result.append(result)
            self.targets.append(address)
            self._rows.append(rows)
            self._row_sizes.append(size // (sum(rows) or 1))

    def gradient_rule(self, group: Group) -> gradients.Rule | None:
        return ops.with_reduction(gradients.reducescatter, self.signature)

    @classmethod
    def run(cls, batch: Sequence[Reducescatter], group: Group) -> None:
        signature = batch[0].signature
        for dtype, device, indices in signature.journeys:
            transport = group.transport(device)
            rows, row_sizes = flat(batch, _ROWS, indices), flat(batch, _ROW_SIZES, indices)
            parts = Buffer.by_rank(flat(batch, SOURCES, indices), row_sizes, rows)
            own_sizes = [each[group.rank] * size for each, size in zip(rows, row_sizes, strict=True)]
            target = Buffer(flat(batch, TARGETS, indices), own_sizes)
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

    def _deal(self, description: Description, group: Group) -> tuple[Sequence[int], list[int]]:
        """The shape of this rank's result, and how many rows each rank gets."""
        share, extra = divmod(rows_of(description), group.size)
        rows = [share + 1] * extra + [share] * (group.size - extra)
        return (rows[group.rank], *description[1][1:]), rows
