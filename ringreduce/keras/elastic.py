"""Elastic training for Keras, on any back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras.callbacks import CallbackList

from ringreduce import runtime
from ringreduce.elastic import generators
from ringreduce.elastic.handlers import StateHandler
from ringreduce.elastic.objects import ObjectState
from ringreduce.elastic.state import State, run
from ringreduce.errors import RingreduceError
from ringreduce.keras import internals
from ringreduce.keras.callbacks import Logs
from ringreduce.keras.variables import to_numpy

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "ObjectState",
    "State",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

if keras.backend.backend() == "torch":  # Dropout then draws from PyTorch's generators, which this registers.
    import ringreduce.torch.elastic  # noqa: F401


def _read(variables: Sequence[Any]) -> list[Any]:
    return list(map(to_numpy, variables))


def _assign(variables: Sequence[Any], values: Sequence[Any], owner: Any) -> None:
    if len(variables) != len(values):
        raise RingreduceError(
            f"rank {runtime.rank()}: the commit has {len(values)} variables of {owner.name!r}, which has "
            f"{len(variables)}. Build it as it was built then, before you call the elastic function."
        )
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


class _ModelHandler(StateHandler):
    replicated = True

    def state_dict(self) -> list[Any]:
        return _read(self.value.weights)

    def load_state_dict(self, stored: list[Any]) -> None:
        _assign(self.value.weights, stored, self.value)

    def _seeds(self) -> list[Any]:
        weights = set(map(id, self.value.weights))
        return [each for each in self.value.variables if id(each) not in weights]

    def own_state(self) -> list[Any]:
        """Dropout's, for example."""
        return _read(self._seeds())

    def load_own_state(self, stored: list[Any]) -> None:
        _assign(self._seeds(), stored, self.value)


class _OptimizerHandler(StateHandler):
    replicated = True

    def __init__(self, value: Any, trained: Any) -> None:
        super().__init__(value)
        self._trained = trained

    def state_dict(self) -> list[Any]:
        return _read(self.value.variables)

    def load_state_dict(self, stored: list[Any]) -> None:
        if len(stored) > len(self.value.variables) and self._trained is not None:
            internals.build(self.value, self._trained.trainable_weights)
        elif len(stored) < len(self.value.variables):
            stored = self._as_first_built(stored)
        _assign(self.value.variables, stored, self.value)

    def _as_first_built(self, stored: list[Any]) -> list[Any]:
        """A commit from before the first step has only step counts and learning rates."""
        fresh = type(self.value).from_config(self.value.get_config())
        _assign(fresh.variables, stored, self.value)
        internals.build(fresh, internals.variables_to_train(self.value))
        return _read(fresh.variables)


class _Resumed(NamedTuple):
    """How things stood at the commit that was restored."""

    ranks: int
    generators: dict[str, Any]


class KerasState(ObjectState):
    """Restores a built model, its optimizer, and any others among the keyword arguments, in place."""

    def __init__(self, model: Any, optimizer: Any = None, backend: object = None, **kwargs: Any) -> None:
        if not internals.is_built(model):
            raise ValueError(
                f"rank {runtime.rank()}: the model has no weights yet, so a commit could not be restored "
                "into it. Start it with keras.Input(shape), or call model.build(shape)."
            )
        optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        super().__init__(model=model, optimizer=optimizer, **kwargs)
        self._resumed: _Resumed | None = None

    def _handler_for(self, value: Any) -> StateHandler | None:
        if isinstance(value, keras.Optimizer):
            models = [each for name in self._names if isinstance(each := getattr(self, name), keras.Layer)]
            owners = [each for each in models if getattr(each, "optimizer", None) is value]
            owners = owners or ([self.model] if value is self.optimizer else [None])
            return _OptimizerHandler(value, owners[0])
        return _ModelHandler(value) if isinstance(value, keras.Layer) else super()._handler_for(value)

    def _restored(self, ranks: int) -> None:
        super()._restored(ranks)
        self._resumed = _Resumed(ranks, generators.capture())


class _StateCallback(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self, state: Any, counter: str | None = None) -> None:
        super().__init__()
        self.state = state
        if counter and counter not in state._names:
            raise ValueError(
                f"{type(self).__name__} counts in state.{counter}. Pass {counter}=0 to the State."
            )


class CommitStateCallback(_StateCallback):
    """Commits every so many batches and after each epoch, once all other callbacks have had their turn."""

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        if not isinstance(batches_per_commit, int) or batches_per_commit < 1:
            raise ValueError(f"batches_per_commit must be 1 or more, not {batches_per_commit!r}.")
        self.batches_per_commit = batches_per_commit
        self._batches, self._due = 0, False

    def on_train_begin(self, logs: Logs = None) -> None:
        self._batches = 0

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not isinstance(internals.model_of(self).train_function, _Skip):
            self._batches += 1
            self._due = self._batches % self.batches_per_commit == 0

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._due = True

    def commit_if_due(self) -> None:
        if self._due:
            self._due, _ = False, self.model  # Asking for it brings JAX's state back into the variables.
            self.state.commit()


class _Skip:
    """A train_function that uses up its data and trains on nothing."""

    def __init__(self, model: Any) -> None:
        self.real, self._batches = model.train_function, model.steps_per_execution

    def __call__(self, *arguments: Any) -> Any:
        *jax_state, data = arguments
        for _ in zip(range(self._batches), data, strict=False):
            pass
        return ({}, *jax_state) if jax_state else {}


class UpdateBatchStateCallback(_StateCallback):
    """Counts the epoch's finished batches in `state.batch`, and passes over them after a relaunch."""

    def __init__(self, state: ObjectState) -> None:
        super().__init__(state, "batch")
        self._generators: dict[str, Any] = {}  # What starting and skipping draw had been drawn before.

    def on_train_begin(self, logs: Logs = None) -> None:
        if resumed := getattr(self.state, "_resumed", None):
            self.state._resumed, self._generators = None, resumed.generators
            self.state.batch = self.state.batch * resumed.ranks // runtime.size()  # The same share is done.

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        generators.apply(self._generators)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._train_again()
        if batch < self.state.batch:
            model = internals.model_of(self)
            model.train_function = _Skip(model)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if batch < self.state.batch:
            generators.apply(self._generators)
        self.state.batch = max(self.state.batch, batch + 1)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._train_again()
        self.state.batch, self._generators = 0, {}

    def _train_again(self) -> None:
        model = internals.model_of(self)
        if isinstance(model.train_function, _Skip):
            model.train_function = model.train_function.real


class UpdateEpochStateCallback(_StateCallback):
    """Counts finished epochs in `state.epoch`, for fit()'s `initial_epoch`."""

    def __init__(self, state: ObjectState) -> None:
        super().__init__(state, "epoch")

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1


def _commit(callbacks: Any, _: None) -> None:
    for each in callbacks.callbacks:
        if isinstance(each, CommitStateCallback):
            each.commit_if_due()


internals.follow(CallbackList, "on_train_batch_end", _commit)
internals.follow(CallbackList, "on_epoch_end", _commit)
