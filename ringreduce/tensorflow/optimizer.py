"""DistributedOptimizer for the optimizers of tf.compat.v1.train. Keras's are passed on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from ringreduce.collectives.compression import Compressor
from ringreduce.collectives.ops import ReduceOp
from ringreduce.keras.optimizer import check_passes, distribute
from ringreduce.keras.reducer import Reducer
from ringreduce.process_sets import ProcessSet, global_process_set
from ringreduce.tensorflow.backend import TENSORFLOW, as_written

v1 = tf.compat.v1
_Reduce = Callable[[Sequence[Any], Sequence[Any]], list[Any]]


class _Optimizer(v1.train.Optimizer):  # type: ignore[name-defined,misc]
    """compute_gradients() reduces. apply_gradients() does so for variables that did not come from there."""

    def __init__(self, wrapped: Any, name: str | None, reducer: Reducer, passes: int, average: bool) -> None:
        super().__init__(use_locking=False, name=name or f"Distributed{type(wrapped).__name__}")
        self._optimizer = wrapped._optimizer if isinstance(wrapped, _Optimizer) else wrapped  # type: Any
        self._reducer, self._passes, self._average = reducer, passes, average
        self._computed: set[Any] = set()
        self._totals: dict[Any, Any] = {}  # Of the passes since the last update; under None, their number.

    def register_local_var(self, var: Any) -> None:
        """Its gradient stays on this rank."""
        self._reducer.keep_local(var)

    @as_written
    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        gradients, variables = zip(*self._optimizer.compute_gradients(*args, **kwargs), strict=True)
        self._computed.update(variable.ref() for variable in variables)
        reduced = self._reduce(gradients, variables, self._reducer.reduce)
        if self._passes == 1 and not tf.executing_eagerly():  # Another optimizer may apply them.
            TENSORFLOW.mark_reduced(reduced, variables, self._reducer)
        return list(zip(reduced, variables, strict=True))

    @as_written
    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = [(gradient, TENSORFLOW.unwrap(variable)) for gradient, variable in grads_and_vars]
        if own := {i: pair for i, pair in enumerate(pairs) if pair[1].ref() not in self._computed}:
            gradients, variables = zip(*own.values(), strict=True)
            reduced = self._reduce(gradients, variables, self._reducer.reduce_once)
            for index, gradient in zip(own, reduced, strict=True):
                pairs[index] = gradient, pairs[index][1]
        if tf.executing_eagerly():
            self._computed.clear()
        if self._passes == 1:
            return self._optimizer.apply_gradients(pairs, global_step, name)

        def update() -> Any:
            with tf.control_dependencies([self._optimizer.apply_gradients(pairs, global_step, name)]):
                return _after([total.assign(tf.zeros_like(total)) for total in self._totals.values()])

        def skip() -> Any:
            return _after([] if global_step is None else [v1.assign_add(global_step, 1)])

        with tf.control_dependencies([gradient for gradient, _ in pairs if gradient is not None]):
            counter = self._totals[None]
            with tf.control_dependencies([counter.assign_add(1)]):
                return tf.group(tf.cond(counter.read_value() >= self._passes, update, skip))

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()

    def _reduce(self, gradients: Sequence[Any], variables: Sequence[Any], reduce: _Reduce) -> list[Any]:
        reduced = self._reducer.align(gradients, variables)
        places = [index for index, gradient in enumerate(reduced) if gradient is not None]
        present, variables = [reduced[i] for i in places], [variables[i] for i in places]
        present = (
            reduce(present, variables) if self._passes == 1 else self._accumulate(present, variables, reduce)
        )
        for index, gradient in zip(places, present, strict=True):
            reduced[index] = gradient
        return reduced

    def _accumulate(self, gradients: Sequence[Any], variables: Sequence[Any], reduce: _Reduce) -> Any:
        totals = []
        for gradient, variable in zip(gradients, variables, strict=True):
            total = self._total(variable.ref(), variable.shape, variable.dtype.base_dtype)
            totals.append(tf.identity(total.assign_add(TENSORFLOW.dense(gradient))))
        if self._average:
            totals = [total / self._passes for total in totals]
        last = self._total(None, [], tf.int64).read_value() + 1 >= self._passes
        return TENSORFLOW.cond([last], lambda: reduce(totals, variables), lambda: totals)

    def _total(self, key: Any, shape: Any, dtype: Any) -> Any:
        if key not in self._totals:
            with tf.init_scope():  # Local, so that it is neither broadcast nor saved.
                self._totals[key] = v1.Variable(
                    tf.zeros(shape, dtype),
                    False,
                    [v1.GraphKeys.LOCAL_VARIABLES],
                    name="passes",
                    use_resource=True,
                )
        return self._totals[key]


class _Adasum(_Optimizer):
    """Each rank takes `passes` steps of its own. Then what they have changed is combined."""

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)

    @as_written
    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        variables = self._reducer.shared([variable for gradient, variable in pairs if gradient is not None])
        starts = [self._total(each.ref(), each.shape, each.dtype.base_dtype) for each in variables]
        counter = self._total(None, [], tf.int64)

        def remember() -> Any:
            return _after([start.assign(each) for start, each in zip(starts, variables, strict=True)])

        def combine() -> Any:
            changes = [each.read_value() - start for each, start in zip(variables, starts, strict=True)]
            combined = zip(variables, starts, self._reducer.reduce(changes, variables), strict=True)
            return _after(
                [counter.assign(0), *(each.assign(start + change) for each, start, change in combined)]
            )

        with tf.control_dependencies([tf.cond(tf.equal(counter, 0), remember, lambda: _after([]))]):
            step = self._optimizer.apply_gradients(pairs, global_step, name)
        with tf.control_dependencies([step]):
            return tf.group(tf.cond(counter.assign_add(1) >= self._passes, combine, lambda: _after([])))


def _after(ops: list[Any]) -> Any:
    with tf.control_dependencies(ops):
        return tf.identity(True)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compressor,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Make a v1 or Keras optimizer use the gradients of all the ranks."""
    how = compression, sparse_as_dense, op, gradient_predivide_factor, process_set, scale_local_gradients
    reducer = Reducer(TENSORFLOW, *how)
    if not isinstance(optimizer, v1.train.Optimizer):
        return distribute(optimizer, reducer, backward_passes_per_step, average_aggregated_gradients)
    kind = _Adasum if op == ReduceOp.Adasum else _Optimizer
    return kind(
        optimizer, name, reducer, check_passes(backward_passes_per_step), average_aggregated_gradients
    )
