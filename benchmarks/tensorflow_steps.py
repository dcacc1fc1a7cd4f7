"""TensorFlow's side of the benchmarks."""

from __future__ import annotations

import functools
import importlib
import json
import os
import socket
from typing import Any, Callable

import keras
import tensorflow as tf

from benchmarks import calls, interfaces
from benchmarks.collectives import Collective
from benchmarks.keras_steps import RATE, Plain, residual_network
from benchmarks.names import HOROVOD, MIRRORED, Way
from benchmarks.team import Team


class HorovodApi(Plain):
    def __init__(self, package: str) -> None:
        self._hvd: Any = importlib.import_module(f"{package}.tensorflow")
        self._keras: Any = importlib.import_module(f"{package}.tensorflow.keras")
        self._hvd.init()
        self._has_xla = package != HOROVOD  # Horovod has it on GPUs only.

    def interface(self, name: str, team: Team) -> interfaces.Interface:
        lacking = name == "tf_xla" and not self._has_xla
        return interfaces.TensorFlow(self._hvd, "tf_function" if lacking else name)

    def ways_to_call(self, work: Collective, interface: interfaces.Interface) -> dict[Way, interfaces.Call]:
        way = "without XLA" if work.interface == "tf_xla" and not self._has_xla else ""
        return {way: calls.horovod_api(work, self._hvd, {})}

    def tape(self, tape: Any) -> Any:
        return self._hvd.DistributedGradientTape(tape)

    def optimizer(self, optimizer: Any) -> Any:
        return self._keras.DistributedOptimizer(optimizer)


class Mirrored(Plain):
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


class Tape:
    def __init__(self, library: Plain, blocks: int, widths: tuple[int, ...]) -> None:
        self._library = library
        with library.scope():
            self.model = residual_network(blocks, widths)
            self._sgd = keras.optimizers.SGD(library.rate_for_tape())
            self._sgd.build(self.model.trainable_variables)
        self._step = tf.function(library.each_replica(self._take_step), autograph=False)

    def seconds(self, batch: Any, team: Team) -> float:
        return team.time(functools.partial(self._step, *map(tf.constant, batch)))

    def _take_step(self, x: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.model(x) - y))
        variables = self.model.trainable_variables
        self._sgd.apply_gradients(zip(self._library.tape(tape).gradient(loss, variables), variables))
