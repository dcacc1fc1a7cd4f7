"""Keeps the ranks together in fit(): they stop at the same batch, and their models are compared.

A callback cannot do this, because one that comes later in the list may still ask to stop. So it runs
after the whole list, in any fit() with a distributed optimizer or a BroadcastGlobalVariablesCallback.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from keras.callbacks import CallbackList

from ringreduce import runtime
from ringreduce.collectives import control
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.ops import ReduceOp
from ringreduce.diagnostics import replicas
from ringreduce.keras import internals, variables
from ringreduce.keras.backends.base import Reduction
from ringreduce.keras.callbacks import (
    BroadcastGlobalVariablesCallback,
    LearningRateScheduleCallback,
    MetricAverageCallback,
)
from ringreduce.keras.optimizer import distribution_of
from ringreduce.process_sets import ProcessSet, global_process_set

_NOBODY = np.iinfo(np.int64).max
_FIRST_CHECK = 3

_uneven: list[_Fit] = []  # Those that wait for join().


class _Fit:
    def __init__(self, callbacks: Any, process_set: ProcessSet) -> None:
        self._callbacks, self._process_set = callbacks, process_set
        self._model = internals.model_of(callbacks)
        self._coordinator = process_set.coordinator()
        self._steps = 0
        self._stopped_by: int | None = None
        self._joins = self._joined = False  # In every epoch; and in this one, already.

    def begin(self) -> bool:
        """False if the ranks' epochs end at different steps, and each goes through them by itself."""
        steps = (self._callbacks.params or {}).get("steps") or 0  # 0 if Keras cannot tell.
        fewest, negated_most = self._least([steps, -steps], "steps in an epoch")
        even = fewest == -negated_most
        averages = any(isinstance(each, MetricAverageCallback) for each in self._callbacks.callbacks)
        # Where ranks meet after an epoch, one that got there early would leave the others stuck in a step.
        self._joins = self._process_set is global_process_set and (not fewest if even else averages)
        if self._joins and not even:
            for each in self._callbacks.callbacks:
                if isinstance(each, LearningRateScheduleCallback):
                    each._stretch_to(-negated_most)
        return even or self._joins

    def end_steps(self) -> None:
        """Answer the ranks that have more batches in this epoch, and take over their updates."""
        if not self._joins or self._joined:
            return
        self._joined, last = True, control.join()
        stopped_by = _NOBODY if self._stopped_by is None else self._stopped_by
        fewest, negated_most, first = self._least([self._steps, -self._steps, stopped_by], "steps made")
        self._steps, self._stopped_by = -negated_most, None if first == _NOBODY else first
        if fewest != self._steps:
            self.catch_up({self._process_set: last})

    def end_epoch(self) -> None:
        self._joined = False
        self.vote()

    def end_batch(self) -> None:
        self._steps += 1
        if replicas.is_due(self._steps):
            self._compare()
        self.vote()

    def vote(self) -> None:
        if self._stopped_by is None:
            rank = self._coordinator.group.job_rank
            (first,) = self._least([rank if self._model.stop_training else _NOBODY], "stop training")
            self._stopped_by = None if first == _NOBODY else first
        if self._stopped_by is not None:
            self._model.stop_training = True

    def end(self) -> None:
        model = self._callbacks.model
        if (root := self._rank_with_the_final_weights()) is not None:
            weights = variables.shared(model, model.weights, self._local())
            variables.broadcast(weights, root, self._process_set)
        self._joins = False  # evaluate() may be given the same list of callbacks.
        # Without the callback, a short fit() may only be building the model for a broadcast.
        too_short = 0 < self._steps < _FIRST_CHECK and _broadcasts(self._callbacks)
        if too_short and runtime.current_job().settings.check_replicas:
            self._compare()

    def catch_up(self, last_ranks: Mapping[ProcessSet, int]) -> None:
        if self._coordinator.open:
            root = last_ranks[self._process_set]
            variables.broadcast_model(self._model, self._local(), root, self._process_set)

    def _rank_with_the_final_weights(self) -> int | None:
        """EarlyStopping goes back to its best weights at the end, whether or not it has stopped fit()."""
        rank = self._coordinator.group.job_rank
        restores = any(getattr(each, "restore_best_weights", False) for each in self._callbacks.callbacks)
        claims = [restores and rank == self._stopped_by, restores, rank == self._stopped_by]
        ranks = self._least([rank if claim else _NOBODY for claim in claims], "the final weights")
        return next((each for each in ranks if each != _NOBODY), None)

    def _compare(self) -> None:
        model = self._callbacks.model
        weights = variables.shared(model, model.trainable_weights, self._local())
        replicas.check(list(variables.fingerprints(weights, model.optimizer)), self._steps, self._coordinator)

    def _local(self) -> list[Any]:
        return [each for callback in _broadcasts(self._callbacks) for each in callback.local_variables]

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
        if process_set.included() is False:
            return
        if (fit := _Fit(callbacks, process_set)).begin():
            callbacks.ringreduce_fit = fit
        else:
            _uneven.append(fit)


@control.after_join.append
def _catch_up(last_ranks: Mapping[ProcessSet, int]) -> None:
    """A rank that ran out of batches has missed the last updates."""
    while _uneven:
        _uneven.pop(0).catch_up(last_ranks)


def _if_distributed(action: Callable[[_Fit], None]) -> Callable[..., None]:
    return lambda callbacks, *_: action(fit) if (fit := getattr(callbacks, "ringreduce_fit", None)) else None


internals.follow(CallbackList, "on_train_begin", _begin)
internals.follow(CallbackList, "on_train_batch_end", _if_distributed(_Fit.end_batch))
internals.precede(CallbackList, "on_test_begin", _if_distributed(_Fit.end_steps))
internals.precede(CallbackList, "on_epoch_end", _if_distributed(_Fit.end_steps))
internals.follow(CallbackList, "on_epoch_end", _if_distributed(_Fit.end_epoch))
internals.follow(CallbackList, "on_train_end", _if_distributed(_Fit.end))
