"""Distributes a Keras optimizer by hooking its `apply`, which every way to train goes through."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

from ringreduce.collectives.ops import ReduceOp
from ringreduce.keras import internals
from ringreduce.keras.backends.base import Reduction
from ringreduce.keras.reducer import Reducer


class Distribution:
    def __init__(self, optimizer: Any, reducer: Reducer, sums_passes: bool) -> None:
        self.reducer = reducer
        self._optimizer = optimizer
        self.sums_passes = sums_passes
        self._prepared = False

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> Any:
        optimizer, reducer = self._optimizer, self.reducer
        plain = functools.partial(type(optimizer).apply, optimizer)
        given = None if trainable_variables is None else list(trainable_variables)
        variables = internals.variables_to_train(optimizer) if given is None else given
        if not len(grads) or len(grads) != len(variables):
            return plain(grads, given)  # Keras has the message.
        if not self._prepared:  # An optimizer keeps the variables that it was built with.
            self._prepared = True
            reducer.backend.prepare_for(internals.variables_to_train(optimizer) or variables)
        natives = list(map(reducer.backend.unwrap, variables))
        gradients = reducer.align(grads, natives)
        if optimizer.gradient_accumulation_steps:
            internals.build(optimizer, variables)
            return plain(self._reduce_last_pass(gradients, variables, natives), given)
        return plain(reducer.reduce_once(gradients, natives), given)

    def _reduce_last_pass(self, gradients: list[Any], variables: list[Any], natives: list[Any]) -> list[Any]:
        """Keras adds up the passes. On the last, we take its sums away and hand it the reduced totals."""
        optimizer, backend = self._optimizer, self.reducer.backend
        passes = optimizer.gradient_accumulation_steps
        places = [index for index, gradient in enumerate(gradients) if gradient is not None]
        own = [backend.dense(gradients[index]) for index in places]
        accumulators = [internals.accumulator(optimizer, variables[index]) for index in places]
        last = keras.ops.equal((internals.passes_made(optimizer) + 1) % passes, 0)

        def reduce() -> list[Any]:
            scale = optimizer.loss_scale_factor or 1  # Keras divides by it before it adds.
            totals = [g + earlier.value * scale for g, earlier in zip(own, accumulators, strict=True)]
            given = [gradients[index] for index in places]
            totals = self.reducer.reduce_once(totals, [natives[index] for index in places], given)
            return [total * passes for total in totals] if self.sums_passes else totals

        for index, gradient in zip(places, backend.cond([last], reduce, lambda: own), strict=True):
            gradients[index] = gradient
        for earlier in accumulators:
            earlier.assign(keras.ops.where(last, keras.ops.zeros_like(earlier.value), earlier.value))
        return gradients


def distribution_of(optimizer: Any) -> Distribution | None:
    """Its own, or else that of one of its parts."""
    inner = innermost(optimizer)
    found = (getattr(each, "ringreduce_distribution", None) for each in (inner, *_parts(inner)))
    return next(filter(None, found), None)


def _parts(optimizer: Any) -> list[Any]:
    """The optimizers to which a MultiOptimizer hands its variables."""
    return list(getattr(optimizer, "optimizers", ()))


def innermost(optimizer: Any) -> Any:
    return optimizer.inner_optimizer if isinstance(optimizer, LossScaleOptimizer) else optimizer


def check_passes(passes: int) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise ValueError(f"backward_passes_per_step must be a whole number, 1 or more, not {passes!r}.")
    return passes


def distribute(optimizer: Any, reducer: Reducer, passes: int, average_passes: bool) -> Any:
    """Changes the optimizer and returns it. Doing so again replaces the options."""
    if not isinstance(optimizer, keras.Optimizer):
        raise TypeError(
            f"DistributedOptimizer takes an optimizer of Keras 3, not {optimizer!r}. Make one with "
            "keras.optimizers; for a v1 optimizer, use ringreduce.tensorflow.DistributedOptimizer."
        )
    if reducer.how.op == ReduceOp.Adasum:
        raise ValueError(
            "Keras optimizers take op=Average or op=Sum. "
            "For Adasum of the gradients, use DistributedGradientTape(tape, op=Adasum)."
        )
    inner = innermost(optimizer)
    if any(map(distribution_of, _parts(inner))):
        raise ValueError(
            f"The parts of this {type(inner).__name__} are distributed already, so gradients would be "
            "reduced twice. Wrap either the whole or its parts."
        )
    if check_passes(passes) > 1 and hasattr(inner, "optimizers"):
        raise ValueError(
            f"A {type(inner).__name__} cannot add up passes. Leave out backward_passes_per_step, and give "
            "its parts gradient_accumulation_steps."
        )
    if passes > 1 and inner.gradient_accumulation_steps != passes:
        if inner.built or inner.gradient_accumulation_steps:
            raise ValueError(
                f"backward_passes_per_step={passes} needs an optimizer that is not yet built and has no "
                "other gradient_accumulation_steps. Wrap it when it is new, and set only one of the two."
            )
        inner.gradient_accumulation_steps = passes
    distribution = Distribution(inner, reducer, sums_passes=passes > 1 and not average_passes)
    inner.ringreduce_distribution = distribution
    inner.apply = reducer.backend.as_written(distribution.apply)
    inner.register_local_var = optimizer.register_local_var = reducer.keep_local
    return optimizer


def _finite_everywhere(scaler: Any, finite: Any) -> Any:
    """compile() puts a LossScaleOptimizer around ours, and all ranks must skip the same steps."""
    distribution = distribution_of(scaler)
    if distribution is None or not (reducer := distribution.reducer).takes_part():
        return finite
    how, own = Reduction(reducer.process_set, ReduceOp.Min), keras.ops.cast(finite, "int32")
    return keras.ops.cast(reducer.backend.allreduce([own], how, "gradients are finite")[0], "bool")


internals.follow(LossScaleOptimizer, "check_finite", _finite_everywhere)
