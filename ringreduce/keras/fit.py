"""Keeps the ranks together in fit(): they stop at the same batch, and their models are compared.

A callback cannot do this, because one that comes later in the list may still ask to stop. So it runs
after the whole list, in any fit() with a distributed optimizer or a BroadcastGlobalVariablesCallback.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from keras.callbacks import CallbackList

from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.ops import ReduceOp
from ringreduce.diagnostics import replicas
from ringreduce.keras import internals, variables
from ringreduce.keras.backends.base import Reduction
from ringreduce.keras.callbacks import BroadcastGlobalVariablesCallback
from ringreduce.keras.optimizer import distribution_of
from ringreduce.process_sets import ProcessSet, global_process_set

_NOBODY = np.iinfo(np.int64).max


class _Fit:
    def __init__(self, callbacks: Any, process_set: ProcessSet) -> None:
        self._callbacks, self._process_set = callbacks, process_set
        self._model = internals.model_of(callbacks)
        self._steps = 0
        self._stopped_by: int | None = None

    def is_even(self) -> bool:
        """If not, the ranks' epochs end at different steps, and they cannot wait for each other there."""
        steps = (self._callbacks.params or {}).get("steps") or 0
        fewest, negated_most = self._least([steps, -steps], "steps in an epoch")
        return fewest == -negated_most

    def end_batch(self) -> None:
        self._steps += 1
        if replicas.is_due(self._steps):
            model = self._callbacks.model
            own = variables.fingerprints(self._shared(model.trainable_weights), model.optimizer)
            replicas.check(list(own), self._steps, self._process_set.coordinator())
        self.vote()

    def vote(self) -> None:
        if self._stopped_by is None:
            rank = self._process_set.coordinator().group.job_rank
            (first,) = self._least([rank if self._model.stop_training else _NOBODY], "stop training")
            self._stopped_by = None if first == _NOBODY else first
        if self._stopped_by is not None:
            self._model.stop_training = True

    def end(self) -> None:
        if self._stopped_by is not None:  # That rank may have gone back to its best weights.
            weights = self._shared(self._callbacks.model.weights)
            variables.broadcast(weights, self._stopped_by, self._process_set)

    def _shared(self, weights: list[Any]) -> list[Any]:
        for callback in _broadcasts(self._callbacks):
            weights = variables.without(weights, callback.local_variables)
        distribution = distribution_of(self._model.optimizer)
        return distribution.reducer.shared(weights) if distribution else weights

    def _least(self, values: list[int], name: str) -> list[int]:
        (least,) = Reduction(self._process_set, ReduceOp.Min).run(ARRAYS, [np.array(values, np.int64)], name)
        return list(map(int, least))


def _broadcasts(callbacks: Any) -> list[BroadcastGlobalVariablesCallback]:
    return [each for each in callbacks.callbacks if isinstance(each, BroadcastGlobalVariablesCallback)]


def _begin(callbacks: Any, _: None) -> None:
    callbacks.ringreduce_fit = None
    distribution = distribution_of(getattr(internals.model_of(callbacks), "optimizer", None))
    if distribution or _broadcasts(callbacks):
        process_set = distribution.reducer.process_set if distribution else global_process_set
        if process_set.included() is not False and (fit := _Fit(callbacks, process_set)).is_even():
            callbacks.ringreduce_fit = fit


def _if_distributed(action: Callable[[_Fit], None]) -> Callable[[Any, None], None]:
    return lambda callbacks, _: action(fit) if (fit := getattr(callbacks, "ringreduce_fit", None)) else None


internals.follow(CallbackList, "on_train_begin", _begin)
internals.follow(CallbackList, "on_train_batch_end", _if_distributed(_Fit.end_batch))
internals.follow(CallbackList, "on_epoch_end", _if_distributed(_Fit.vote))
internals.follow(CallbackList, "on_train_end", _if_distributed(_Fit.end))
