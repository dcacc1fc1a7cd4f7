"""alltoall: each rank sends some of its rows to every rank."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ringreduce._native import Buffer
from ringreduce.collectives import gradients
from ringreduce.collectives.framework import Framework
from ringreduce.collectives.operands import TensorRequest, rows_of, signature_of, with_free_rows
from ringreduce.transports.group import Group
from ringreduce.transports.host_memory import HOST
from ringreduce.transports.protocol import cut


class Alltoall(TensorRequest):
    """Its result is the tensor, and the number of rows that came from each rank."""

    collective = "alltoall"

    def __init__(self, framework: Framework, group: Group, tensors: Sequence[Any], splits: Any) -> None:
        (description,) = self._unpack(framework, tensors, writable=False)
        self.splits = _check_splits(splits, rows_of(description), group.size)
        self.signature = signature_of(self.collective, (with_free_rows(description),))

    def gradient_rule(self, group: Group) -> gradients.Rule | None:
        return partial(gradients.alltoall, received_splits=self.result[1].tolist())

    @classmethod
    def run(cls, batch: Sequence[Alltoall], group: Group) -> None:
        (request,) = batch
        (_, shape, device), row_size = request.signature.tensors[0], request.signature.sizes[0]
        counts = np.array([request.splits, request.splits], np.int64)
        group.cpu.alltoall(*(HOST.buffer(row).split(group.size, counts.itemsize) for row in counts))
        received: list[int] = counts[1].tolist()
        result, address = request._allocate_late(0, (sum(received), *shape[1:]), group)
        outgoing, incoming = (
            cut(Buffer.at(start, sum(rows) * row_size), (each * row_size for each in rows))
            for start, rows in ((request.sources[0], request.splits), (address, received))
        )
        group.transport(device).alltoall(outgoing, incoming)
        request.result = [result, request._framework.counts(received)]


def _check_splits(splits: Any, rows: int, ranks: int) -> list[int]:
    if splits is None:
        if rows % ranks:
            raise ValueError(f"{rows} rows cannot be divided evenly among {ranks} ranks. Pass splits.")
        return [rows // ranks] * ranks
    counts = np.asarray(splits.tolist() if hasattr(splits, "tolist") else splits)
    if counts.dtype.kind not in "iu" or counts.shape != (ranks,) or counts.min() < 0:
        raise ValueError(
            f"splits must be {ranks} integers, none negative, one for each rank; not {splits!r}."
        )
    checked: list[int] = counts.tolist()
    if sum(checked) != rows:
        raise ValueError(
            f"splits {checked} add up to {sum(checked)}, but must cover the tensor's {rows} rows."
        )
    return checked
