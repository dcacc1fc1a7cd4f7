"""Steps of training, as workloads."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import nn
from torch.optim import Optimizer

from benchmarks.models import Model
from benchmarks.names import TENSORFLOW, Way
from benchmarks.team import Team
from benchmarks.workloads import Samples, Workload

Distribute = Callable[[nn.Module], tuple[nn.Module, Optimizer]]

TOKENS = 16
POWERSGD_RANK, POWERSGD_START = 4, 2
CAN_FUSE = torch.__version__ >= "2.4"  # On the CPU.
# How far a run's change of the weights may be from the reference's, as a share of it. No change is 1.
TOLERANCE, LOW_RANK_TOLERANCE = 0.02, 0.75


@dataclass(frozen=True)
class Recipe:
    adamw: bool = False  # With its default arguments. Else plain SGD.
    fused: bool = False
    shard: bool = False
    compression: str = ""  # fp16, bf16 or powersgd.
    passes: int = 1

    @property
    def kind(self) -> type[Optimizer]:
        return torch.optim.AdamW if self.adamw else torch.optim.SGD

    @property
    def arguments(self) -> dict[str, Any]:
        if not self.adamw:
            return {"lr": 0.01}
        return {"fused": True} if self.fused and CAN_FUSE else {}

    def optimizer(self, model: nn.Module) -> Optimizer:
        return self.kind(model.parameters(), **self.arguments)


SGD = Recipe()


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
    recipe: Recipe = SGD

    def ways(self, library: Any, team: Team) -> dict[Way, Samples]:
        return {name: self._samples(way, team) for name, way in library.ways_to_train(self.recipe).items()}

    def calibrate(self) -> dict[str, Any]:
        if self.balanced_at is None:
            return {}
        model = self.model()
        optimizer = self.recipe.optimizer(model)
        transfer = _bytes(model.parameters()) / self.balanced_at

        def seconds(sequences: int) -> float:
            start = time.perf_counter()
            _step(model, optimizer, self._batch(sequences))
            return time.perf_counter() - start

        sequences = 8
        for _ in range(3):  # A step has a fixed cost too, so one proportion is not enough.
            sequences = max(1, round(sequences * transfer / min(seconds(sequences) for _ in range(3))))
        return {"sequences": sequences}

    def _batch(self, sequences: int) -> torch.Tensor:
        return torch.randn(self.recipe.passes, 2, sequences, TOKENS, self.model.width)

    def _samples(self, distribute: Distribute, team: Team) -> Samples:
        torch.manual_seed(0)
        plain = self.model()
        replica = copy.deepcopy(plain)
        trainers = {"plain": (plain, self.recipe.optimizer(plain)), "distributed": distribute(replica)}
        torch.manual_seed(1 + team.rank)
        for number in itertools.count():
            _copy_weights(plain, replica)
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
class TrainingLoop(Workload):
    """Whole steps on one sequence of 16 tokens per rank. A sample is the mean of `steps`, back to back.

    Afterwards a plain model takes the same steps from the same weights, on all ranks' data. The two must have
    moved alike, and all ranks must have the same weights. PowerSGD sends a part of each matrix's gradient and
    owes the rest, so it sees the same data on every step, and is judged by all its steps since the warm-up.
    """

    model: type[Model]
    recipe: Recipe
    steps: int = 4  # More than POWERSGD_START, so that the first sample is all the warm-up that is needed.

    def ways(self, library: Any, team: Team) -> dict[Way, Samples]:
        return {name: self._samples(way, team) for name, way in library.ways_to_train(self.recipe).items()}

    def _samples(self, distribute: Distribute, team: Team) -> Samples:
        torch.manual_seed(0)
        plain = self.model()
        reference = Recipe(self.recipe.adamw, fused=True).optimizer(plain)
        replica = copy.deepcopy(plain)
        wrapped, optimizer = distribute(replica)
        low_rank = self.recipe.compression == "powersgd"
        shape = 1, 2, team.size, TOKENS, self.model.width
        batches = [torch.randn(shape)] * self.steps
        for number in itertools.count():
            if number < 2 or not low_rank:
                _copy_weights(plain, replica)
                before = _weights(replica)
            batches = batches if low_rank else [torch.randn(shape) for _ in batches]
            own = [batch[:, :, team.rank, None] for batch in batches]
            seconds = team.time(functools.partial(_steps, wrapped, optimizer, own))
            _steps(plain, reference, batches)
            most = LOW_RANK_TOLERANCE if low_rank else TOLERANCE
            for start, found, expected in zip(before, _weights(replica), _weights(plain)):
                error = float((found - expected).norm() / (expected - start).norm())
                team.check(error < most, f"weights off by {error:.1%} of the reference's change")
                team.check(torch.allclose(found, team.mean(found), 1e-6, 1e-8), "weights unlike its peers'")
            sample = {"seconds": seconds / self.steps}
            if self.recipe.compression:
                sample["error"] = error
            if self.recipe.adamw:
                held = _state_bytes(getattr(optimizer, "optim", optimizer))  # ZeRO keeps it one level down.
                sample["state"] = team.largest(held / _state_bytes(reference))
            yield sample


def _steps(model: nn.Module, optimizer: Optimizer, batches: Iterable[torch.Tensor]) -> None:
    for batch in batches:
        _step(model, optimizer, batch)


def _step(model: nn.Module, optimizer: Optimizer, batch: torch.Tensor) -> None:
    """`batch` has inputs and targets for each backward pass."""
    optimizer.zero_grad()
    for number, (inputs, targets) in enumerate(batch, 1):
        holds_back = number < len(batch) and hasattr(model, "no_sync")
        with model.no_sync() if holds_back else contextlib.nullcontext():
            nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()


@torch.no_grad()
def _copy_weights(target: nn.Module, source: nn.Module) -> None:
    for stale, current in zip(target.parameters(), source.parameters()):
        stale.copy_(current)


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(each.numel() * each.element_size() for each in tensors if torch.is_tensor(each))


def _state_bytes(optimizer: Optimizer) -> int:
    return sum(_bytes(state.values()) for state in optimizer.state.values())


def _spread(tensor: torch.Tensor, count: int, offset: int = 0) -> torch.Tensor:
    """About `count` evenly spread elements."""
    stride = max(1, tensor.numel() // count) | 1
    return tensor.detach().to_dense().reshape(-1)[offset % stride :: stride]


def _weights(model: nn.Module) -> list[torch.Tensor]:
    """Some of every vector, and some of every matrix."""
    return [
        torch.cat([_spread(each, 1024) for each in model.parameters() if (each.dim() > 1) == matrices])
        for matrices in (False, True)
    ]


def _probe(model: nn.Module, offset: int) -> torch.Tensor:
    """Some of each parameter and of its gradient."""
    return torch.cat([_spread(t, 32, offset) for each in model.parameters() for t in (each, each.grad)])


@dataclass(frozen=True)
class KerasStep(Workload):
    """The time added to a step of SGD on 16 rows per rank, in Keras's fit() or in a tf.function with a tape.

    Samples are pairs, as in TrainingStep. A step of fit() lasts from the start of one batch to that of the
    next. The model has `blocks` residual blocks, each of dense layers of these widths.
    """

    blocks: int
    widths: tuple[int, ...]
    fit: bool = True
    framework: str = TENSORFLOW

    def ways(self, library: Any, team: Team) -> dict[Way, Samples]:
        from benchmarks import keras_steps

        if self.fit:
            trainer = keras_steps.Fit
        else:
            from benchmarks.tensorflow_steps import Tape as trainer
        return {"": keras_steps.samples(trainer, library, team, self.blocks, self.widths)}
