"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each matrix travels as two thin factors.

    M = gradient + error    P = orthonormal(reduce(M Q))    Q = reduce(M' P)    gradient = P Q'

A rank's next error is the part of its own M that P does not span. All of it is linear in M, so it holds
for sums and averages, and for a rank that contributes zeros. Q starts the next step's iteration.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ringreduce.collectives.compression import misplaced_powersgd, this_rank
from ringreduce.torch import factors
from ringreduce.torch.feedback import Memory

if TYPE_CHECKING:
    from ringreduce.torch.gradient import Gradient

_LEAST_GAIN = 2  # A matrix whose factors are not so many times smaller travels whole.


@dataclass(frozen=True)
class PowerSGD:
    """Lossy compression for DistributedOptimizer. It holds only options, so optimizers may share it.

    A higher `rank` is closer to the true gradient, and sends more. Each parameter's first `start_step`
    gradients are exact: Adam's first steps move every weight equally far, so a wrong sign counts in full.
    """

    rank: int = 4
    start_step: int = 10

    def __post_init__(self) -> None:
        for name, least in ("rank", 1), ("start_step", 0):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise ValueError(
                    f"{this_rank()}powersgd's {name} must be a whole number, {least} or more, not {value!r}."
                )

    def compress(self, tensor: Any) -> Any:
        raise misplaced_powersgd()

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        raise misplaced_powersgd()

    def shrinks(self, grad: Tensor) -> bool:
        if grad.dim() < 2 or not grad.is_floating_point() or not grad.numel():
            return False
        return _LEAST_GAIN * self.rank * sum(_sides(grad)) * _working_dtype(grad).itemsize <= grad.nbytes


class _Matrix(NamedTuple):
    grad: Tensor
    memory: Memory
    total: Tensor  # M, in the error's memory.
    left: Tensor  # P'
    right: Tensor  # Q'


class Exchange:
    """One bucket's two trips. Each method gives the tensors to reduce in place before the next is called.

    Memory as large as the gradients is gone through three times, a matrix at a time.
    """

    def __init__(self, options: PowerSGD, gradients: list[Gradient], grads: list[Tensor]) -> None:
        self._rank, self._feedback = options.rank, gradients[0].policy.feedback
        self._exact: list[Tensor] = []
        self._chosen: list[tuple[Gradient, Tensor]] = []
        self._matrices: list[_Matrix] = []
        self.may_go_on = True
        self._memories = list(map(self._feedback.memory_of, gradients))
        for gradient, grad, memory in zip(gradients, grads, self._memories, strict=True):
            if memory.reductions >= options.start_step and options.shrinks(grad):
                self._chosen.append((gradient, grad.detach()))
            else:
                self._exact.append(grad)
        self._chosen.sort(key=lambda each: _sides(each[1]))  # Equal ones are worked on as a batch.

    def first_trip(self, round_number: int) -> list[Tensor]:
        self._feedback.forget_overflow()
        if not self._chosen:
            return self._exact
        like, dtype = self._chosen[0][1], _working_dtype(self._chosen[0][1])
        self._shorts, self._longs = zip(*(_sides(grad) for _, grad in self._chosen), strict=True)
        self._lefts = like.new_empty((self._rank, sum(self._shorts)), dtype=dtype)
        self._rights = like.new_empty((self._rank, sum(self._longs)), dtype=dtype)
        places = self._lefts.split_with_sizes(self._shorts, 1), self._rights.split_with_sizes(self._longs, 1)
        for (gradient, grad), left, right in zip(self._chosen, *places, strict=True):
            memory = self._feedback.memories[gradient]
            total = _as_matrix(self._feedback.add(gradient, grad, dtype, round_number))
            if memory.guess is None:
                memory.guess = factors.first_guess(self._rank, total.shape[1], dtype, grad.device)
            torch.mm(memory.guess, total.T, out=left)
            self._matrices.append(_Matrix(grad, memory, total, left, right))
        return [*self._exact, self._lefts]

    def second_trip(self) -> list[Tensor]:
        """Empty if no matrix is compressed."""
        self.may_go_on = False
        if not self._matrices:
            return []
        for batch in factors.batches(self._lefts, self._shorts):
            factors.orthonormalise_(batch)
        factors.coarsen_(self._lefts)
        for _, _, total, left, right in reversed(self._matrices):  # The last ones may still be in cache.
            torch.mm(left, total, out=right)
            total.addmm_(left.T, right, alpha=-1)
        return [self._rights]

    def finish(self) -> None:
        for memory in self._memories:
            memory.reductions += 1
        self._feedback.inspect([*self._exact, self._lefts, self._rights] if self._matrices else self._exact)
        if not self._matrices:
            return
        batches = factors.batches(self._rights, self._longs)
        guesses = [guess for batch in batches for guess in factors.next_guesses(batch)]
        factors.coarsen_(self._rights)
        for (grad, memory, total, left, right), guess in zip(self._matrices, guesses, strict=True):
            memory.guess = guess
            direct = grad.dtype == total.dtype and grad.is_contiguous()
            product = grad if direct else total.new_empty(grad.shape)
            torch.mm(left.T, right, out=_as_matrix(product))
            if not direct:
                grad.copy_(product)


def _sides(grad: Tensor) -> tuple[int, int]:
    rows = grad.shape[0]
    columns = grad.numel() // rows
    return min(rows, columns), max(rows, columns)


def _as_matrix(contiguous: Tensor) -> Tensor:
    """With its short side first, which is the one that has to be orthonormalised."""
    matrix = contiguous.view(contiguous.shape[0], -1)
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T


def _working_dtype(grad: Tensor) -> torch.dtype:
    return torch.float64 if grad.dtype == torch.float64 else torch.float32
