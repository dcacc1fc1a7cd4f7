"""A transport's whole contract."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from types import ModuleType
from typing import Any, Protocol

from ringreduce._native import Buffer, Reduction
from ringreduce.dtypes import LARGEST_ELEMENT

EMPTY = Buffer.at(0, 0)


class Memory(Protocol):
    """Local work on the kind of memory that a transport's buffers lie in."""

    arrays: ModuleType  # NumPy, or a module like it.

    def buffer(self, array: Any) -> Buffer:
        """The bytes of one of that module's contiguous arrays."""

    def copy(self, target: Buffer, source: Buffer) -> None: ...

    def scale(self, target: Buffer, source: Buffer, how: Reduction) -> None:
        """Apply `how` to a single term."""


class Transport(Protocol):
    """Every rank makes the same calls in the same order, one at a time, with sizes that fit together.

    Lists have one entry per rank. A source may be the very memory that it is written to.
    """

    @property
    def memory(self) -> Memory: ...

    def allreduce(self, source: Buffer, target: Buffer, how: Reduction) -> None: ...

    def reducescatter(self, parts: Sequence[Buffer], target: Buffer, how: Reduction) -> None:
        """Rank r's `target` becomes the reduction of everyone's parts[r]."""

    def allgather(self, source: Buffer, parts: Sequence[Buffer]) -> None:
        """Everyone's parts[r] becomes rank r's `source`."""

    def broadcast(self, data: Buffer, root: int) -> None: ...

    def alltoall(self, outgoing: Sequence[Buffer], incoming: Sequence[Buffer]) -> None:
        """A buffer is scattered in the same way on both sides, and on a GPU not at all."""


def cut(buffer: Buffer, sizes: Iterable[int]) -> list[Buffer]:
    """Consecutive parts of these sizes."""
    sizes = list(sizes)
    return list(map(buffer.slice, accumulate(sizes, initial=0), sizes))


def share(size: int, ranks: int) -> int:
    """One rank's part of so many bytes: whole elements of any dtype, and at least one."""
    return max(size // ranks // LARGEST_ELEMENT, 1) * LARGEST_ELEMENT


def weight(how: Reduction, terms: int) -> float:
    """What a partial result over this many ranks has been divided by.

    A partial average must not overflow its dtype, and dividing by a power of two loses no bits.
    """
    return 1 << (terms - 1).bit_length() if how.divisor != 1 else 1


def partial(how: Reduction, terms: int) -> Reduction:
    """The reduction that yields such a partial result."""
    return Reduction(how.element, how.operation, weight(how, terms), 1, how.wire)
