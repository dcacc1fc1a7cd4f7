"""Inputs whose right results every rank can work out by itself, and the count of wrong elements."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ringreduce.diagnostics.bench.options import REDUCING, Options

_PERIOD = 251  # Prime, so that data which lands a power of two away is noticed.
_CHUNK = 4096 * _PERIOD  # Elements that are compared at a time.
_LARGEST = 127  # Whole numbers up to this are exact in every dtype, and in bfloat16 on the wire.
_MOST_DOUBLINGS = 6
_OPERATIONS: dict[str, np.ufunc] = {"min": np.minimum, "max": np.maximum, "product": np.multiply}
_EPSILON = {"fp16": 2.0**-10, "bf16": 2.0**-7}


class Answers:
    """Each rank's input repeats one row of a table. `count` is the number of elements in a rank's part."""

    def __init__(self, collective: str, options: Options, rank: int, size: int, arrays: Any) -> None:
        self._collective, self._rank, self._size, self._arrays = collective, rank, size, arrays
        self._dtype = np.dtype(options.dtype)
        op = options.op if collective in REDUCING else ""
        self._rows = rows = _terms(op, size)
        self._tolerance = 0.0
        self._reduced = _OPERATIONS.get(op, np.add).reduce(rows)
        if op == "average" and self._dtype.kind == "f":
            self._reduced = self._reduced / size
            self._tolerance = 2 * _EPSILON.get(options.compression, float(np.finfo(self._dtype).eps))
        elif op == "average":
            self._reduced //= size

    def source(self, count: int) -> Any:
        parts = self._size if self._collective in ("reducescatter", "alltoall") else 1
        return self._arrays.asarray(np.resize(self._rows[self._rank].astype(self._dtype), parts * count))

    def wrong(self, result: Any, count: int) -> int:
        parts = list(self._parts(count))
        if result.shape != (len(parts) * count,) or result.dtype != self._dtype:
            return len(parts) * count
        wrong = 0
        for number, (row, start) in enumerate(parts):
            part = result[number * count : (number + 1) * count]
            expected = np.resize(np.roll(row, -start), min(count, _CHUNK))
            for at in range(0, count, _CHUNK):
                chunk = part[at : at + _CHUNK]
                found = chunk if self._arrays is np else chunk.get()
                right = expected[: found.size]
                wrong += found.size - int(np.count_nonzero(abs(found - right) <= self._tolerance * right))
        return wrong

    def _parts(self, count: int) -> Iterator[tuple[np.ndarray, int]]:
        """Each part of the result: the row that it repeats, and from where."""
        start = self._rank * count % _PERIOD if self._collective in ("reducescatter", "alltoall") else 0
        if self._collective in REDUCING:
            yield self._reduced, start
        else:
            yield from ((row, start) for row in self._rows[: 1 if self._collective == "broadcast" else None])


def _terms(op: str, ranks: int) -> np.ndarray:
    """No partial result exceeds _LARGEST, so the order of the terms cannot matter."""
    generator, shape = np.random.RandomState(0), (ranks, _PERIOD)  # Its stream never changes with NumPy.
    turn = (np.arange(ranks)[:, None] + np.arange(_PERIOD)) % ranks
    if op == "product":
        return np.where(turn < _MOST_DOUBLINGS, generator.randint(1, 3, shape), 1)
    if op in ("sum", "average"):
        return np.where(turn < _LARGEST, generator.randint(0, max(_LARGEST // ranks, 1) + 1, shape), 0)
    return generator.randint(0, _LARGEST + 1, shape)
