"""The average of integers, exact and truncated toward zero, from sums that cannot overflow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ringreduce._native import Buffer, Element, Operation, Reduction, SharedGroup
from ringreduce.dtypes import DTYPES
from ringreduce.transports.protocol import Memory, Transport

_SUM = Reduction(Element.int64, Operation.sum, 1, 1)
_ELEMENTS_AT_ONCE = 1 << 16  # Bounds the wider copies, and keeps them in cache.


class ExactAverage:
    """64-bit values travel as quotient and remainder by the number of ranks; others are just widened."""

    def __init__(self, transport: Transport, dtype: str, ranks: int, scale: float) -> None:
        self._transport = transport
        self._memory: Memory = transport.memory
        self._dtype = DTYPES[dtype]
        self._ranks = ranks
        self._scale = scale
        # Only partial sums need more bits, and shared memory has none.
        self._direct = None
        if isinstance(transport, SharedGroup) and scale == 1:
            self._direct = Reduction(self._dtype.element, Operation.sum, ranks, 1)

    def allreduce(self, source: Buffer, target: Buffer) -> None:
        if self._direct:
            return self._transport.allreduce(source, target, self._direct)
        step = _ELEMENTS_AT_ONCE * self._dtype.size
        for at in range(0, source.size, step):
            sums = self._widen(source.slice(at, step))
            self._transport.allreduce(self._memory.buffer(sums), self._memory.buffer(sums), _SUM)
            self._divide(sums, target.slice(at, step))

    def reducescatter(self, parts: Sequence[Buffer], target: Buffer, rank: int) -> None:
        if self._direct:
            return self._transport.reducescatter(parts, target, self._direct)
        step = max(_ELEMENTS_AT_ONCE // self._ranks, 1) * self._dtype.size
        for at in range(0, max(part.size for part in parts), step):
            wide = [self._widen(part.slice(at, step)) for part in parts]
            buffers = [self._memory.buffer(each) for each in wide]
            self._transport.reducescatter(buffers, buffers[rank], _SUM)
            self._divide(wide[rank], target.slice(at, step))

    def _widen(self, source: Buffer) -> Any:
        xp = self._memory.arrays
        values = xp.empty(source.size // self._dtype.size, self._dtype.name)
        self._memory.copy(self._memory.buffer(values), source)
        return (
            xp.stack(xp.divmod(values, self._ranks), axis=1)
            if self._dtype.size == 8
            else values.astype("int64")
        )

    def _divide(self, sums: Any, target: Buffer) -> None:
        xp = self._memory.arrays
        floor, remainder = xp.divmod(sums[:, 1] if self._dtype.size == 8 else sums, self._ranks)
        if self._dtype.size == 8:
            floor += sums[:, 0]  # Their sum may have wrapped round, and this wraps it back.
        if self._scale == 1:
            average = floor + ((floor < 0) & (remainder != 0))
        else:
            lowest, highest = self._dtype.limits()
            total = floor.astype("float64") * self._ranks + remainder
            # The largest 64-bit values have no float64, so stop just short of them.
            average = xp.clip(total * self._scale / self._ranks, lowest, highest - (int(highest) >> 53))
        narrow = average.astype(self._dtype.name)
        self._memory.copy(target, self._memory.buffer(narrow))
