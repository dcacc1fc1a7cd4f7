"""TensorFlow's side of the benchmarks. It runs on Keras 3, and on the Keras 2 that Horovod needs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import json
import os
import socket
import time
from typing import Any, Callable

import numpy as np
import tensorflow as tf
import torch

from benchmarks.libraries import MIRRORED
from benchmarks.team import Team
from benchmarks.workloads import Samples

keras = tf.keras

TOKENS = 16
RATE = 1e-3
FIT_STEPS, FIT_WARM_UP = 9, 4  # fit() has work of its own in its first steps.


class Plain:
    """No library. The others differ from it only where they must."""

    can_fit = True

    def scope(self) -> Any:
        return contextlib.nullcontext()

    def tape(self, tape: Any) -> Any:
        return tape

    def each_replica(self, step: Callable[..., None]) -> Callable[..., None]:
        return step

    def optimizer(self, optimizer: Any) -> Any:
        return optimizer

    def rate_for_tape(self) -> float:
        return RATE


class HorovodApi(Plain):
    def __init__(self, package: str) -> None:
        self._hvd: Any = importlib.import_module(f"{package}.tensorflow")
        self._keras: Any = importlib.import_module(f"{package}.tensorflow.keras")
        self._hvd.init()

    def tape(self, tape: Any) -> Any:
        return self._hvd.DistributedGradientTape(tape)

    def optimizer(self, optimizer: Any) -> Any:
        return self._keras.DistributedOptimizer(optimizer)


class Mirrored(Plain):
    can_fit = False  # Keras 3's fit() fails on its per-replica batches.

    def __init__(self) -> None:
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        with socket.create_server(("127.0.0.1", 0)) as free:
            workers = world.allgather(f"127.0.0.1:{free.getsockname()[1]}")
        task = {"type": "worker", "index": world.rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def scope(self) -> Any:
        return self._strategy.scope()

    def each_replica(self, step: Callable[..., None]) -> Callable[..., None]:
        return lambda *batch: self._strategy.run(step, batch)

    def rate_for_tape(self) -> float:
        return RATE / self._strategy.num_replicas_in_sync  # It sums the gradients.


def start(name: str, threads: int) -> Plain:
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    return Mirrored() if name == MIRRORED else HorovodApi(name)


def residual_network(blocks: int, widths: tuple[int, ...]) -> Any:
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((widths[-1],))
    for _ in range(blocks):
        y = x
        for width in widths:
            y = keras.layers.Dense(width, "tanh")(y)
        x = x + 0.05 * y
    return keras.Model(inputs, x)


class Trainer:
    def __init__(self, library: Plain, blocks: int, widths: tuple[int, ...], fit: bool) -> None:
        self._library = library
        with library.scope():
            self.model = model = residual_network(blocks, widths)
            if fit:
                model.compile(library.optimizer(keras.optimizers.SGD(RATE)), "mse", jit_compile=False)
            else:
                self._sgd = keras.optimizers.SGD(library.rate_for_tape())
                self._sgd.build(model.trainable_variables)
        self._step = tf.function(library.each_replica(self._take_step), autograph=False)
        self.seconds = self._time_fit if fit else self._time_step

    def _take_step(self, x: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.model(x) - y))
        variables = self.model.trainable_variables
        self._sgd.apply_gradients(zip(self._library.tape(tape).gradient(loss, variables), variables))

    def _time_step(self, batch: tuple[Any, Any], team: Team) -> float:
        return team.time(functools.partial(self._step, *batch))

    def _time_fit(self, batch: tuple[Any, Any], team: Team) -> float:
        starts: list[float] = []
        clock = keras.callbacks.LambdaCallback(
            on_batch_begin=lambda *_, **__: starts.append(time.perf_counter())
        )
        data = tf.data.Dataset.from_tensors(batch).repeat()
        team.largest(0)
        self.model.fit(data, steps_per_epoch=FIT_STEPS, verbose=0, callbacks=[clock], shuffle=False)
        return team.largest(float(np.diff(starts[FIT_WARM_UP:]).mean()))


def samples(library: Plain, team: Team, blocks: int, widths: tuple[int, ...], fit: bool) -> Samples:
    trainers = {
        "plain": Trainer(Plain(), blocks, widths, fit),
        "distributed": Trainer(library, blocks, widths, fit),
    }
    plain, replica = (trainer.model for trainer in trainers.values())
    random = np.random.default_rng(1 + team.rank)
    for number in itertools.count():
        plain.set_weights(replica.get_weights())
        before = _probe(replica)
        batch = tuple(map(tf.constant, random.standard_normal((2, TOKENS, widths[-1]), np.float32)))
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
