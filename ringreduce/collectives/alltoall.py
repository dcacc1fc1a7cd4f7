"""alltoall: each rank sends some of its rows to every rank."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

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
    with_free_rows,
)
from ringreduce.transports.group import Group
from ringreduce.transports.host_memory import HOST


class Alltoall(TensorRequest):
    """Its result is the tensor, and the number of rows that came from each rank."""

    collective = "alltoall"

    def __init__(self, framework: Framework, group: Group, tensors: Sequence[Any], splits: Any) -> None:
        (description,) = self._unpack(framework, tensors, writable=False)
        self.splits = _check_splits(splits, rows_of(description), group.size)
        self.signature = signature_of(
            self.collective, (with_free_rows(description),), fusable=description[2] == "cpu"
        )

    def gradient_rule(self, group: Group) -> gradients.Rule | None:
        return partial(gradients.alltoall, received_splits=self.result[1].tolist())

    @classmethod
    def run(cls, batch: Sequence[Alltoall], group: Group) -> None:
        sent = [request.splits for request in batch]
        counts = np.empty((2, group.size, len(batch)), np.int64)
        counts[0].T[:] = sent
        mine_and_theirs = HOST.buffer(counts).split(2 * group.size, counts.itemsize)
        group.cpu.alltoall(mine_and_theirs[: group.size], mine_and_theirs[group.size :])
        received: list[list[int]] = counts[1].T.tolist()
        targets = []
        for request, rows in zip(batch, received, strict=True):
            result, address = request._allocate_late(
                0, (sum(rows), *request.signature.tensors[0].shape[1:]), group
            )
            request.result = [result, request._framework.counts(rows)]
            targets.append(address)
        row_sizes = flat(batch, SIZES)
        group.transport(batch[0].signature.tensors[0].device).alltoall(
            Buffer.by_rank(flat(batch, SOURCES), row_sizes, sent),
            Buffer.by_rank(targets, row_sizes, received),
        )


def _check_splits(splits: Any, rows: int, ranks: int) -> list[int]:
    if splits is None:
        if rows % ranks:
            raise ValueError(f"{rows} rows cannot be divided evenly among {ranks} ranks. Pass splits.")
        return [rows // ranks] * ranks
    counts = np.asarray(splits.tolist() if hasattr(splits, "tolist") else splits)
    checked: list[int] = counts.tolist()
    if counts.dtype.kind not in "iu" or counts.shape != (ranks,) or min(checked) < 0:
        raise ValueError(
            f"splits must be {ranks} integers, none negative, one for each rank; not {splits!r}."
        )
    if sum(checked) != rows:
        raise ValueError(
            f"splits {checked} add up to {sum(checked)}, but must cover the tensor's {rows} rows."
        )
    return checked
