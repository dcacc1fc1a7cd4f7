"""Which rank updates which rows of which parameter. Every rank works out the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

# Cuts fall between whole vectors of the processor, so that each element is rounded as without them.
_VECTOR = 64
_SLACK = 0.05  # What that may add to a rank's share.


class Part(NamedTuple):
    rank: int
    axis: int = -1  # Negative for a whole parameter.
    start: int = 0
    length: int = 0

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """These rows of a parameter, of its gradient or of its state. A view, unless it is sparse."""
        if self.axis < 0:
            return tensor
        if tensor.is_sparse:
            return tensor.narrow_copy(self.axis, self.start, self.length)
        return tensor.detach().narrow(self.axis, self.start, self.length)


class Layout:
    """A parameter is dealt when it is first trained, so that frozen ones do not unbalance the ranks."""

    def __init__(self, rank: int, ranks: int, may_cut: bool) -> None:
        self.rank, self.ranks = rank, ranks
        self.parts: dict[torch.Tensor, list[Part]] = {}
        self._may_cut = may_cut
        self.cut: dict[torch.Tensor, torch.Size] = {}  # With the shapes that they had then.
        self._loads = [0] * ranks
        self._away = WeakIdKeyDictionary()

    def undealt(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        new = dict.fromkeys(each for each in parameters if each not in self.parts)
        return [each for each in new if each not in self._away] if self._away else list(new)

    def follow(self, parameters: Sequence[torch.Tensor]) -> None:
        """Let go of those that have left the optimizer, and take back those that have returned."""
        listed = dict.fromkeys(parameters)
        for parameter in self.parts.keys() - listed.keys():
            self._away[parameter] = self.parts.pop(parameter), self.cut.pop(parameter, None)
        for parameter in [each for each in listed if each in self._away] if self._away else ():
            self.parts[parameter], shape = self._away.pop(parameter)  # Its state may still be in shares.
            self.cut.update({parameter: shape} if shape else {})

    def deal(self, parameters: Sequence[torch.Tensor]) -> None:
        """The largest first, each to the rank that has least. Few have to be cut."""
        self._loads = [0] * self.ranks
        for parameter in self.parts:
            self._count(parameter)
        fair = (sum(self._loads) + sum(each.nbytes for each in parameters)) / self.ranks
        for parameter in sorted(parameters, key=lambda each: -each.nbytes):
            takers = sorted(range(self.ranks), key=self._loads.__getitem__)
            parts = self.parts[parameter] = self._cut(parameter, takers, fair)
            self._count(parameter)
            if len(parts) > 1:
                self.cut[parameter] = parameter.shape

    def still_fits(self) -> bool:
        return all(parameter.shape == shape for parameter, shape in self.cut.items())

    def own(self, parameter: torch.Tensor) -> Part | None:
        for part in self.parts.get(parameter, ()):
            if part.rank == self.rank:
                return part
        return None

    def _count(self, parameter: torch.Tensor) -> None:
        for part in self.parts[parameter]:
            self._loads[part.rank] += part.of(parameter).nbytes

    def _cut(self, parameter: torch.Tensor, takers: list[int], fair: float) -> list[Part]:
        if not self._may_cut or parameter.numel() <= _VECTOR:
            return [Part(takers[0])]
        # The axis that is outermost in memory, so that each part is contiguous.
        axis = max(range(parameter.dim()), key=lambda d: (parameter.shape[d] > 1, parameter.stride(d)))
        rows = parameter.shape[axis]
        step = _VECTOR // math.gcd(_VECTOR, parameter.numel() // rows)
        step = step if step * parameter.nbytes / rows <= fair * _SLACK else 1
        step_bytes = step * parameter.nbytes // rows
        parts: list[Part] = []
        start = 0
        for rank in takers:
            wanted = step * max(math.ceil((fair - self._loads[rank]) / step_bytes), 1)
            length = rows - start if rank == takers[-1] else min(wanted, rows - start)
            parts.append(Part(rank, axis, start, length))
            if (start := start + length) == rows:
                break
        return parts if len(parts) > 1 else [Part(takers[0])]
