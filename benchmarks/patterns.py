"""Inputs whose results can be checked bit for bit at the speed of memory, at any size.

Each rank has an endless stream of small whole numbers, with a prime period. A tensor is a stretch of it, and
each sample starts further on. So every order of addition is exact, even in 16 bits, and a stale or misplaced
element shows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

PERIOD = 8191
BLOCK = 8 * PERIOD  # Elements that are written or compared at once.


class Stream:
    def __init__(self, period: torch.Tensor) -> None:
        self.period = period
        self._table = period.repeat(BLOCK // PERIOD + 1)
        self._bytes = self._table.view(torch.uint8).numpy().tobytes()

    @classmethod
    def of_rank(cls, rank: int, dtype: torch.dtype) -> Stream:
        limit = 2 if dtype == torch.bool else 16
        generator = torch.Generator().manual_seed(rank)
        return cls(torch.randint(limit, (PERIOD,), generator=generator).to(dtype))

    def write(self, flat: torch.Tensor, start: int) -> None:
        block = self._table[start % PERIOD :][:BLOCK]
        whole = len(flat) // BLOCK * BLOCK
        if whole:
            flat[:whole].view(-1, BLOCK).copy_(block)
        flat[whole:].copy_(block[: len(flat) - whole])

    def matches(self, flat: torch.Tensor, start: int) -> bool:
        width = self.period.element_size()
        found = flat.view(torch.uint8).numpy()
        return all(
            self._bytes.startswith(found[at : at + BLOCK * width], start % PERIOD * width)
            for at in range(0, len(found), BLOCK * width)
        )


class Stretch(NamedTuple):
    stream: Stream
    start: int
    length: int


def holds(tensor: torch.Tensor, stretches: Sequence[Stretch]) -> bool:
    lengths = [stretch.length for stretch in stretches]
    if (tensor.dtype, tensor.numel()) != (stretches[0].stream.period.dtype, sum(lengths)):
        return False
    pieces = tensor.detach().contiguous().view(-1).split(lengths)
    return all(
        stream.matches(piece, start) for piece, (stream, start, length) in zip(pieces, stretches) if length
    )
