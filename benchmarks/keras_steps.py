"""Keras's side of the benchmarks: Keras 3 on each back end, and the Keras 2 that Horovod needs."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import time
from typing import Any, Callable

import keras
import numpy as np
import torch

from benchmarks.team import Team
from benchmarks.training import TOKENS
from benchmarks.workloads import Samples

RATE = 1e-3
FIT_STEPS, FIT_WARM_UP = 9, 4  # fit() has work of its own in its first steps.


class Plain:
    """No library. The others differ from it only where they must."""

    def scope(self) -> Any:
        return contextlib.nullcontext()

    def tape(self, tape: Any) -> Any:
        return tape

    def each_replica(self, step: Callable[..., None]) -> Callable[..., None]:
        return step

    def wrap(self, model: Any) -> Any:
        return model

    def optimizer(self, optimizer: Any) -> Any:
        return optimizer

    def rate_for_tape(self) -> float:
        return RATE


class Ours(Plain):
    def __init__(self) -> None:
        self._hvd: Any = importlib.import_module("ringreduce.keras")
        self._hvd.init()

    def optimizer(self, optimizer: Any) -> Any:
        return self._hvd.DistributedOptimizer(optimizer)


class Ddp(Plain):
    """On the PyTorch back end, a Keras model is a module."""

    def wrap(self, model: Any) -> Any:
        distributed = torch.nn.parallel.DistributedDataParallel(model)

        class Wrapped(keras.Model):
            def call(self, x: Any) -> Any:
                return distributed(x)

        wrapped = Wrapped()
        wrapped.inner = model
        wrapped.built = True
        return wrapped


def residual_network(blocks: int, widths: tuple[int, ...]) -> Any:
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((widths[-1],))
    for _ in range(blocks):
        y = x
        for width in widths:
            y = keras.layers.Dense(width, "tanh")(y)
        x = x + 0.05 * y
    return keras.Model(inputs, x)


class Fit:
    def __init__(self, library: Plain, blocks: int, widths: tuple[int, ...]) -> None:
        self.model = residual_network(blocks, widths)
        self._fitted = library.wrap(self.model)
        compiled = keras.backend.backend() == "jax"
        self._fitted.compile(library.optimizer(keras.optimizers.SGD(RATE)), "mse", jit_compile=compiled)

    def seconds(self, batch: Any, team: Team) -> float:
        starts: list[float] = []
        clock = keras.callbacks.LambdaCallback(
            on_batch_begin=lambda *_, **__: starts.append(time.perf_counter())
        )
        data: Any = (tuple(batch) for _ in itertools.count())
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            data = tf.data.Dataset.from_tensors(tuple(batch)).repeat()
        team.largest(0)
        self._fitted.fit(data, steps_per_epoch=FIT_STEPS, verbose=0, callbacks=[clock], shuffle=False)
        return team.largest(float(np.diff(starts[FIT_WARM_UP:]).mean()))


def samples(trainer: Any, library: Plain, team: Team, blocks: int, widths: tuple[int, ...]) -> Samples:
    trainers = {
        "plain": trainer(Plain(), blocks, widths),
        "distributed": trainer(library, blocks, widths),
    }
    plain, replica = (each.model for each in trainers.values())
    random = np.random.default_rng(1 + team.rank)
    for number in itertools.count():
        plain.set_weights(replica.get_weights())
        before = _probe(replica)
        batch = random.standard_normal((2, TOKENS, widths[-1]), np.float32)
        seconds = {
            kind: trainers[kind].seconds(batch, team) for kind in sorted(trainers, reverse=number % 2 == 1)
        }
        # The rate is so low that even several steps add up as if taken from the same weights.
        expected = team.mean(_probe(plain)) - before
        if not (_probe(replica) - before - expected).norm() < 0.05 * expected.norm():
            raise AssertionError(f"rank {team.rank} did not get the mean of the ranks' updates")
        yield {"seconds": seconds["distributed"] - seconds["plain"], "plain": seconds["plain"]}


def _probe(model: Any) -> torch.Tensor:
    """About 32 evenly spread elements of each variable."""
    pieces = [each.reshape(-1)[:: max(1, each.size // 32) | 1] for each in model.get_weights()]
    return torch.from_numpy(np.concatenate(pieces)).double()
