"""PowerSGD's arithmetic on the thin factors, made to give the same bits on any processor.

Processors and libraries add in different orders, so every sum here is made exact by rounding its terms
first. All else is one IEEE operation on each element. A factor has one row for each of its vectors.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

# Vectors of whole numbers with this length have dot products that float64 holds exactly.
_UNIT = 2.0**25
_SHORTEST = 2.0**10  # Of what is left of a vector. A shorter one is mostly rounding.
# For each dtype: its significant bits, the most that a matmul keeps (TF32), and the least value whose
# products are still normal.
_FORMATS = {torch.float32: (24, 11, 2.0**-50), torch.float64: (53, 53, 2.0**-480)}
_STIR = 2.0**-10


def batches(factors: Tensor, lengths: Sequence[int]) -> Iterator[Tensor]:
    """Factors that lie side by side, as views (vector, matrix, element) of those with equal lengths."""
    start = 0
    for length, run in groupby(lengths):
        count = len(list(run))
        yield factors.narrow(1, start, count * length).unflatten(1, (count, length))
        start += count * length


def orthonormalise_(batch: Tensor) -> None:
    """Gram-Schmidt. A vector that adds no direction becomes zero."""
    largest = batch.abs().amax(-1, keepdim=True).double().clamp_min_(2.0**-1000)
    root_of_length = 2 ** ((batch.shape[-1].bit_length() + 1) // 2)
    basis = (batch / largest).mul_(_UNIT / root_of_length).round_()
    for index, vector in enumerate(basis):
        earlier = basis[:index]
        for _ in range(2 if index else 0):  # Once is not enough for vectors that are nearly parallel.
            overlaps = (earlier * vector).sum(-1, keepdim=True).mul_(1 / _UNIT).round_()
            vector.sub_((earlier * overlaps).sum(0).mul_(1 / _UNIT).round_())
        # Through float32, which hides the last bit of a library's square root.
        length = (vector * vector).sum(-1, keepdim=True).float().double().sqrt_().float()
        vector.div_(length).mul_(_UNIT).round_().masked_fill_(length < _SHORTEST, 0)
    batch.copy_(basis.mul_(1 / _UNIT))


def coarsen_(factors: Tensor) -> None:
    """Round so that the product of two such factors is exact: to 11 bits, for float32 up to rank 4."""
    digits, most, least = _FORMATS[factors.dtype]
    bits = min((digits - (len(factors) - 1).bit_length()) // 2, most)
    largest = factors.abs().amax(0).clamp_min_(least)
    step = (largest * 2.0**-bits).div_(torch.frexp(largest).mantissa)  # A power of two.
    factors.div_(step).round_().mul_(step)


def next_guesses(batch: Tensor) -> Sequence[Tensor]:
    """Where each matrix's next power iteration starts.

    A trace of the first guess revives a vector that is zero or not finite, and finds directions that are new.
    """
    scaled = (batch / batch.abs().amax(-1, keepdim=True)).nan_to_num_(0, 0, 0)
    first = first_guess(len(batch), batch.shape[-1], batch.dtype, batch.device)
    return scaled.add_(first[:, None], alpha=_STIR).unbind(1)


@functools.lru_cache(maxsize=256)
def first_guess(rank: int, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """It leaves the user's random numbers alone."""
    generator = torch.Generator("cpu").manual_seed(length)
    guess = torch.randn(rank, length, generator=generator, dtype=dtype, device="cpu")
    return guess.to(device, non_blocking=True)
