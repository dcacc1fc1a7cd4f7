"""allgather: every rank gets all ranks' tensors, joined along the first dimension."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import attrgetter, mul
from typing import Any

from ringreduce._native import Buffer
from ringreduce.collectives import gradients
from ringreduce.collectives.framework import Framework
from ringreduce.collectives.operands import (
    SIZES,
    SOURCES,
    TensorRequest,
    flat,
    rows_of,
    signature_of,
    some,
    with_free_rows,
)
from ringreduce.transports.group import Group

_OWN_ROWS = attrgetter("_own_rows")


class Allgather(TensorRequest):
    collective = "allgather"

    def __init__(self, framework: Framework, group: Group, tensors: Sequence[Any], purpose: str = "") -> None:
        described = self._unpack(framework, tensors, writable=False)
        self._own_rows = list(map(rows_of, described))
        self.signature = signature_of(
            self.collective, tuple(map(with_free_rows, described)), purpose=purpose, fusable=True
        )
        self.rows: list[list[int]] = []  # For each tensor, from each rank.

    def gradient_rule(self, group: Group) -> gradients.Rule | None:
        own_rows = [slice(sum(rows[: group.rank]), sum(rows[: group.rank + 1])) for rows in self.rows]
        return partial(gradients.allgather, own_rows=own_rows)

    @classmethod
    def run(cls, batch: Sequence[Allgather], group: Group) -> None:
        own_rows = flat(batch, _OWN_ROWS)
        everyones: list[list[int]] = group.allgather_counts(own_rows).T.tolist()
        targets: list[int] = []
        for request in batch:
            request.result = []
            for index, (_, shape, _) in enumerate(request.signature.tensors):
                request.rows.append(rows := everyones[len(targets)])
                result, address = request._allocate_late(index, (sum(rows), *shape[1:]), group)
                request.result.append(result)
                targets.append(address)
        for _, device, indices in batch[0].signature.journeys:
            row_sizes = flat(batch, SIZES, indices)
            source = Buffer(flat(batch, SOURCES, indices), list(map(mul, some(own_rows, indices), row_sizes)))
            parts = Buffer.by_rank(some(targets, indices), row_sizes, some(everyones, indices))
            group.transport(device).allgather(source, parts)
