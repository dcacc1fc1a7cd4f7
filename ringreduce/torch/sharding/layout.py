"""Which rank updates which rows of which parameter. Every rank works out the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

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
        self._shapes_when_cut: list[tuple[torch.Tensor, torch.Size]] = []
        self._loads = [0] * ranks

    def deal(self, parameters: Sequence[torch.Tensor]) -> None:
        """The largest first, each to the rank that has least. Few have to be cut."""
        fair = (sum(self._loads) + sum(each.nbytes for each in parameters)) / self.ranks
        for parameter in sorted(parameters, key=lambda each: -each.nbytes):
            takers = sorted(range(self.ranks), key=self._loads.__getitem__)
            parts = self.parts[parameter] = self._cut(parameter, takers, fair)
            for part in parts:
                self._loads[part.rank] += part.of(parameter).nbytes
            if len(parts) > 1:
                self._shapes_when_cut.append((parameter, parameter.shape))

    def still_fits(self) -> bool:
        return all(parameter.shape == shape for parameter, shape in self._shapes_when_cut)

    def own(self, parameter: torch.Tensor) -> Part | None:
        for part in self.parts.get(parameter, ()):
            if part.rank == self.rank:
                return part
        return None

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
