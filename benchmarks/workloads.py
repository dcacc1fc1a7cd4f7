"""What one sample is, written once for all libraries. Every sample is checked, outside the timed part."""

from __future__ import annotations

import abc
import copy
import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Optimizer

from benchmarks.libraries import TENSORFLOW, TORCH, Distribute, Library, SumAll
from benchmarks.models import Model, Shape
from benchmarks.team import Team

# An endless series. Each sample has its "seconds", and whatever else helps to judge them.
Samples = Iterator[dict[str, float]]

FLOAT32_BYTES = 4


class Workload(abc.ABC):
    """A dataclass, so that `calibrate` can set its fields."""

    framework = TORCH  # Each has launches of its own, so that the other's threads are not in the way.

    @abc.abstractmethod
    def ways(self, library: Library, team: Team) -> dict[str, Samples]:
        """The samples of each way that `library` has to do this work."""

    def calibrate(self) -> dict[str, Any]:
        """Fields that depend on the machine. Found once, and given to every library."""
        return {}


@dataclass(frozen=True)
class Allreduce(Workload):
    """In-place float32 sums of tensors of these shapes.

    Blocking calls are reported per call. A tiny call is shorter than the ranks' skew at the start, so a
    sample of those is many calls in a row, each on its own tensor. Inputs are written afresh before every
    sample, as gradients are. They are whole numbers that differ by element, rank and sample, so every order
    of addition gives exactly the expected sum, and a stale or misplaced element does not.
    """

    shapes: Sequence[Shape]
    blocking: bool = True

    @classmethod
    def of_bytes(cls, size: int, calls: int = 1) -> Allreduce:
        return cls([(size // FLOAT32_BYTES,)] * calls)

    def ways(self, library: Library, team: Team) -> dict[str, Samples]:
        ways = {"": library.sum_in_turn} if self.blocking else library.ways_to_sum_all()
        return {name: self._samples(way, team) for name, way in ways.items()}

    def _samples(self, sum_all: SumAll, team: Team) -> Samples:
        patterns = {
            f"{index}.{math.prod(shape)}": ((torch.arange(math.prod(shape)) + index) % 8191)
            .float()
            .view(shape)
            for index, shape in enumerate(self.shapes)
        }
        tensors = {name: torch.empty_like(pattern) for name, pattern in patterns.items()}
        payload = FLOAT32_BYTES * sum(map(math.prod, self.shapes))
        for shift in itertools.cycle(range(101)):
            for name, tensor in tensors.items():
                torch.add(patterns[name], shift + team.rank, out=tensor)
            seconds = team.time(functools.partial(sum_all, tensors))
            shifts = sum(shift + rank for rank in range(team.size))
            for name, tensor in tensors.items():
                low, high = tensor.sub_(patterns[name], alpha=team.size).aminmax()
                if not low.item() == high.item() == shifts:
                    raise AssertionError(f"rank {team.rank} got a wrong sum in tensor {name}")
            yield {"seconds": seconds / (len(tensors) if self.blocking else 1), "payload": payload}


@dataclass(frozen=True)
class TrainingStep(Workload):
    """A step of plain SGD on `sequences` sequences of 16 tokens per rank: its whole time, or the time added.

    A sample is a pair of steps from the same weights on the same data, one plain and one distributed, in the
    same process and so on the library's own PyTorch. All ranks run each step at once and the slowest counts,
    so sharing memory bandwidth and waiting for a straggler are in both. The added time is the difference
    within the pair, which cancels the machine's drift; the order swaps each time, which cancels what a step
    leaves in the caches. Negative differences are kept, since dropping them would bias the median.
    A library whose idle threads slowed the plain step would look better than it is, so that step's time is
    reported too: ours should equal gloo's, which has the same PyTorch.

    The plain step is also the check: the distributed gradients and weights must be the ranks' mean of the
    plain ones, at some elements of every parameter, other ones on each step.

    With `balanced_at`, in bytes per second, the batch is sized so that a plain step takes as long as sending
    the gradients once at that rate.
    """

    model: type[Model]
    whole: bool = False
    sequences: int = 1
    balanced_at: float | None = None

    def ways(self, library: Library, team: Team) -> dict[str, Samples]:
        return {name: self._samples(way, team) for name, way in library.ways_to_train().items()}

    def calibrate(self) -> dict[str, Any]:
        if self.balanced_at is None:
            return {}
        model = self.model()
        optimizer = _sgd(model)
        transfer = FLOAT32_BYTES * sum(p.numel() for p in model.parameters()) / self.balanced_at

        def seconds(sequences: int) -> float:
            start = time.perf_counter()
            _step(model, optimizer, self._batch(sequences))
            return time.perf_counter() - start

        sequences = 8
        for _ in range(3):  # A step has a fixed cost too, so one proportion is not enough.
            sequences = max(1, round(sequences * transfer / min(seconds(sequences) for _ in range(3))))
        return {"sequences": sequences}

    def _batch(self, sequences: int) -> torch.Tensor:
        """Inputs and targets."""
        return torch.randn(2, sequences, 16, self.model.width)

    def _samples(self, distribute: Distribute, team: Team) -> Samples:
        torch.manual_seed(0)
        plain = self.model()
        replica = copy.deepcopy(plain)
        trainers = {"plain": (plain, _sgd(plain)), "distributed": distribute(replica, _sgd(replica))}
        torch.manual_seed(1 + team.rank)
        for number in itertools.count():
            with torch.no_grad():
                for stale, current in zip(plain.parameters(), replica.parameters()):
                    stale.copy_(current)
            batch = self._batch(self.sequences)
            seconds = {
                kind: team.time(functools.partial(_step, *trainers[kind], batch))
                for kind in sorted(trainers, reverse=number % 2 == 1)
            }
            expected = team.mean(_probe(plain, number))
            torch.testing.assert_close(_probe(replica, number), expected, rtol=1e-5, atol=1e-7)
            baseline = 0 if self.whole else seconds["plain"]
            yield {"seconds": seconds["distributed"] - baseline, "plain": seconds["plain"]}


@dataclass(frozen=True)
class TensorFlowStep(Workload):
    """The time added to a step of SGD on 16 rows per rank, in a tf.function with a tape or in Keras's fit().

    Samples are pairs, as in TrainingStep. A step of fit() lasts from the start of one batch to that of the
    next. The model has `blocks` residual blocks, each of dense layers of these widths.
    """

    blocks: int
    widths: tuple[int, ...]
    fit: bool
    framework = TENSORFLOW

    def ways(self, library: Any, team: Team) -> dict[str, Samples]:
        from benchmarks import tensorflow_steps

        if self.fit and not library.can_fit:
            return {}
        return {"": tensorflow_steps.samples(library, team, self.blocks, self.widths, self.fit)}


def _sgd(model: nn.Module) -> Optimizer:
    return SGD(model.parameters(), lr=0.01)


def _step(model: nn.Module, optimizer: Optimizer, batch: torch.Tensor) -> None:
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
    optimizer.step()


def _probe(model: nn.Module, offset: int) -> torch.Tensor:
    """About 32 evenly spread elements of each parameter and of its gradient."""
    pieces = []
    for parameter in model.parameters():
        assert parameter.grad is not None
        stride = max(1, parameter.numel() // 32) | 1
        pieces += [t.detach().view(-1)[offset % stride :: stride] for t in (parameter, parameter.grad)]
    return torch.cat(pieces)
