"""Horovod's Keras callbacks. The device arguments have no effect."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from ringreduce import runtime
from ringreduce.collectives.objects import allgather_object
from ringreduce.keras import internals, variables
from ringreduce.keras.optimizer import innermost
from ringreduce.process_sets import global_process_set

Logs = dict[str, Any] | None


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives every rank the root's weights and optimizer state before the first batch of each fit()."""

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.local_variables = list(local_variables or ())
        self._due = True

    def register_local_var(self, var: Any) -> None:
        self.local_variables.append(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        self._due = True  # Not yet, because a later callback may restore a checkpoint.

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if not self._due:
            return
        self._due, model = False, self.model
        if internals.is_built(model):
            self._broadcast()
            return
        train = model.train_function

        def build_and_train(batches: Iterator[Any]) -> Any:
            """On TensorFlow, fit() leaves building to the first step."""
            model.train_function = train
            first = next(batches)
            if built := internals.build_from(model, first):
                self._broadcast()
            logs = train(itertools.chain([first], batches))
            if not built:
                self._broadcast()
            return logs

        model.train_function = build_and_train

    def _broadcast(self) -> None:
        variables.broadcast_model(self.model, self.local_variables, self.root_rank, global_process_set)


class MetricAverageCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Replaces each epoch's metrics by their mean over the ranks that have them, for later callbacks."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        own: dict[str, Any] = {
            key: value if isinstance(value, numbers.Real | np.ndarray) else variables.to_numpy(value)
            for key, value in logs.items()
            if isinstance(value, numbers.Real | np.ndarray) or keras.ops.is_tensor(value)
        }
        everyone = allgather_object(own, "metrics")
        for key in sorted(set().union(*everyone)):
            mean = np.mean([theirs[key] for theirs in everyone if key in theirs], axis=0, dtype=np.float64)
            logs[key] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """From `start_epoch` until `end_epoch`, the learning rate is `initial_lr * multiplier(epoch)`.

    A number m stands for m ** (epoch - start_epoch). Without `staircase` the epoch is a fraction, and the
    rate changes with every batch. Momentum correction scales the velocity along with the rate.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr must be a number. Pass the optimizer's learning rate.")
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.multiplier = (
            multiplier if callable(multiplier) else lambda epoch: multiplier ** (epoch - start_epoch)
        )
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._steps = 1
        self._epoch = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._steps = self.steps_per_epoch or (self.params or {}).get("steps") or 0
        if not self._steps and not self.staircase:
            raise ValueError(
                f"{type(self).__name__} on rank {runtime.rank()} cannot tell how long an epoch is. "
                "Pass steps_per_epoch to it or to fit()."
            )

    def _stretch_to(self, steps: int) -> None:
        """The longest rank's epoch. With epochs of their own lengths, the ranks would use different rates."""
        self._steps = self.steps_per_epoch or steps

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch < self.start_epoch or ended or (self.staircase and batch):
            return
        epoch = self._epoch if self.staircase else self._epoch + batch / self._steps
        old, new = self._rate(), self.initial_lr * self.multiplier(epoch)
        optimizer = innermost(self.model.optimizer)
        optimizer.learning_rate = new
        if self.momentum_correction and old and new != old:
            for velocity in internals.velocities(optimizer):
                velocity.assign(velocity * (new / old))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        return float(variables.to_numpy(self.model.optimizer.learning_rate))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate in a straight line from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # As of the end of the batches that run at this rate, so it is 1 on the last of them.
            progress = min(epoch + self._stride / self._steps, int(epoch) + 1) / warmup_epochs
            return progress + (1 - progress) / runtime.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose
        self._stride = 1

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        self._stride = internals.model_of(self).steps_per_execution  # Callbacks see only each first batch.

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and runtime.rank() == 0:
            print(f"\nThe learning rate has warmed up to {self._rate():g} after epoch {epoch + 1}.")


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """Keeps only the best model. Set `filepath` before fit()."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        accepted = "best.weights.h5" if save_weights_only else "best.keras"
        super().__init__(accepted, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath: Any = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has nowhere to save. Set its filepath before fit().")
        self.filepath = str(self.filepath)
        super().on_train_begin(logs)
