"""Error feedback: what PowerSGD has left out of this rank's gradients, and adds to the next ones."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ringreduce.torch.gradient import Gradient


@dataclass
class Memory:
    """For one parameter. Only `reductions` must be the same on every rank."""

    reductions: int = 0
    guess: Tensor | None = None
    error: Tensor | None = None
    error_at_step: Tensor | None = None  # Only for an optimizer that throws gradients away.
    changed_in: int = 0  # A round.


class Feedback:
    """One optimizer's."""

    def __init__(self) -> None:
        self.memories: weakref.WeakKeyDictionary[Gradient, Memory] = weakref.WeakKeyDictionary()
        self.in_use = False
        self._finite: list[Tensor] = []  # Whether the last round's results were.
        self._keeps_copies = False

    def memory_of(self, gradient: Gradient) -> Memory:
        return self.memories.get(gradient) or self.memories.setdefault(gradient, Memory())

    def add(self, gradient: Gradient, grad: Tensor, dtype: torch.dtype, round_number: int) -> Tensor:
        """The error plus `grad`, contiguous. What the caller leaves of it is the next error."""
        memory, self.in_use = self.memories[gradient], True
        if not _awaits_step(memory, gradient):
            memory.error_at_step = memory.error if self._keeps_copies else None
        error, memory.changed_in = memory.error, round_number
        if error is None or (error.shape, error.dtype, error.device) != (grad.shape, dtype, grad.device):
            memory.guess = memory.error_at_step = None
            memory.error = grad.new_empty(grad.shape, dtype=dtype).copy_(grad)
        elif error is memory.error_at_step:
            memory.error = torch.add(error, grad, out=torch.empty_like(error))
        else:
            return error.add_(grad)
        return memory.error

    def inspect(self, results: list[Tensor]) -> None:
        if self.in_use and results:
            self._finite.append(torch.cat([each.reshape(-1) for each in results]).isfinite().all())

    def forget_overflow(self) -> None:
        """After a result that was not finite, every error is spoilt, or has an old loss scale."""
        verdicts, self._finite = self._finite, []
        for finite in verdicts:
            if finite.is_cpu and finite:  # On a GPU, looking would make the host wait.
                continue
            spoilt = ~finite
            for memory in self.memories.values():
                for error in memory.error, memory.error_at_step:
                    if error is not None:
                        error.masked_fill_(spoilt.to(error.device), 0)

    def discard(self, gradient: Gradient) -> None:
        """What was left out of a gradient that the user threw away must never reach a step.

        The first time, the older error is lost with it. From then on there is a copy to go back to, unless
        the cause was an overflow: a copy is as large as the gradients.
        """
        memory = self.memories.get(gradient)
        if memory is not None and _awaits_step(memory, gradient):
            memory.error, memory.error_at_step, memory.changed_in = memory.error_at_step, None, 0
            if not self._keeps_copies:
                self._finite = [each.cpu() for each in self._finite]
                self._keeps_copies = all(self._finite)


def _awaits_step(memory: Memory, gradient: Gradient) -> bool:
    return all(memory.changed_in > owner.stepped_after for owner in gradient.owners)
