"""allgather: every rank gets all ranks' tensors, joined along the first dimension."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ringreduce._native import Buffer
from ringreduce.collectives import gradients
from ringreduce.collectives.framework import Framework
from ringreduce.collectives.operands import TensorRequest, rows_of, signature_of, with_free_rows
from ringreduce.transports.group import Group
from ringreduce.transports.protocol import cut


class Allgather(TensorRequest):
    collective = "allgather"

    def __init__(self, framework: Framework, group: Group, tensors: Sequence[Any], purpose: str = "") -> None:
        described = self._unpack(framework, tensors, writable=False)
        self._own_rows = list(map(rows_of, described))
        self.signature = signature_of(self.collective, tuple(map(with_free_rows, described)), purpose=purpose)
        self.rows: list[list[int]] = []  # For each tensor, from each rank.

    def gradient_rule(self, group: Group) -> gradients.Rule | None:
        own_rows = [slice(sum(rows[: group.rank]), sum(rows[: group.rank + 1])) for rows in self.rows]
        return partial(gradients.allgather, own_rows=own_rows)

    @classmethod
    def run(cls, batch: Sequence[Allgather], group: Group) -> None:
        (request,) = batch
        request.rows = group.allgather_counts(request._own_rows).T.tolist()
        request.result = []
        sources, parts = [], []
        for index, (rows, row_size) in enumerate(zip(request.rows, request.signature.sizes, strict=True)):
            shape = sum(rows), *request.signature.tensors[index].shape[1:]
            result, address = request._allocate_late(index, shape, group)
            request.result.append(result)
            sources.append(Buffer.at(request.sources[index], rows[group.rank] * row_size))
            parts.append(cut(Buffer.at(address, sum(rows) * row_size), (each * row_size for each in rows)))
        for (_, device), indices in request.signature.kinds.items():
            by_rank = list(map(Buffer.join, zip(*(parts[index] for index in indices), strict=True)))
            group.transport(device).allgather(Buffer.join([sources[index] for index in indices]), by_rank)
