"""What reducing gradients needs from TensorFlow."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import keras
import numpy as np
import tensorflow as tf

from ringreduce.collectives.ops import ReduceOp
from ringreduce.keras.backends.base import Backend, F, Reduction
from ringreduce.keras.reducer import Reducer
from ringreduce.process_sets import ProcessSet
from ringreduce.tensorflow import internals
from ringreduce.tensorflow.peers import Peers
from ringreduce.tensorflow.spec import number_of

_ROUNDING = 1e-4


class _Mark(NamedTuple):
    """Left on a variable whose gradient a distributed tape has computed."""

    gradient: weakref.ref[Any]
    values: weakref.ref[Any]  # Its tensor, which a graph keeps longer than an IndexedSlices.
    process_set: ProcessSet
    eager: bool
    local: bool

    def __reduce__(self) -> Any:
        return type(None), ()  # A copy of the variable has no mark.


class TensorFlow(Backend):
    # Between hosts. An op costs about 0.1 ms. A small bucket starts sooner, and on the CPU is still in cache.
    bucket_bytes = 4 << 20

    @property
    def collectives(self) -> Any:
        return importlib.import_module("ringreduce.tensorflow.mpi_ops")

    def as_written(self, function: F) -> F:
        """Keeps AutoGraph from rewriting the function, and all that it calls."""
        return cast(F, tf.autograph.experimental.do_not_convert(function))

    def is_eager(self) -> bool:
        return bool(tf.executing_eagerly())

    def allreduce(self, tensors: Sequence[Any], how: Reduction, name: str, purpose: str = "") -> list[Any]:
        peers = Peers(number_of(how.process_set), name, overlap=bool(purpose))
        return peers.allreduce(tensors, how.op, how.prescale, how.postscale, purpose, how.wire)

    def cond(self, conditions: Sequence[Any], if_any: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return tf.compat.v1.cond(tf.reduce_any(conditions), if_any, otherwise, strict=True)

    def unwrap(self, variable: Any) -> Any:
        return variable.value if isinstance(variable, keras.Variable) else variable

    def to_numpy(self, value: Any) -> Any:
        # Keras's own conversion needs NumPy 2, which TensorFlow 2.16 rules out.
        return np.asarray(tf.convert_to_tensor(value))

    def size_in_bytes(self, variable: Any) -> int:
        return int((variable.shape.num_elements() or 0) * variable.dtype.size)

    def share(self, gradient: Any, process_set: ProcessSet) -> Any:
        size = tf.cast(Peers(number_of(process_set)).number("query", "size"), gradient.dtype)
        if self.is_sparse(gradient):
            return tf.IndexedSlices(gradient.values / size, gradient.indices, gradient.dense_shape)
        return gradient / size

    def is_sparse(self, gradient: Any) -> bool:
        return isinstance(gradient, tf.IndexedSlices)

    def dense(self, gradient: Any) -> Any:
        return tf.convert_to_tensor(gradient)

    def zeros(self, variable: Any, sparse: bool) -> Any:
        if not sparse:
            return tf.zeros_like(variable)
        rows = tf.zeros([0, *variable.shape[1:]], variable.dtype)
        return tf.IndexedSlices(rows, tf.zeros([0], tf.int64), tf.shape(variable, tf.int64))

    def allreduce_sparse(self, gradient: Any, how: Reduction, name: str) -> Any:
        return allreduce_slices(Peers(number_of(how.process_set), name), gradient, how.op)

    def mark_reduced(self, gradients: Sequence[Any], variables: Sequence[Any], reducer: Reducer) -> None:
        """For an optimizer that gets these gradients, or others made from them."""
        eager, shared = self.is_eager(), set(map(id, reducer.shared(variables)))
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None and isinstance(variable, tf.Variable):
                refs = weakref.ref(gradient), weakref.ref(self._values(gradient))
                local = id(variable) not in shared
                variable.ringreduce_reduced = _Mark(*refs, reducer.process_set, eager, local)

    def was_reduced(self, gradient: Any, variable: Any, process_set: ProcessSet) -> bool | None:
        mark: _Mark | None = getattr(variable, "ringreduce_reduced", None)
        if mark is None or mark.process_set is not process_set:
            return False
        if mark.eager and self.is_eager():  # A mark made in a graph stands for every run of the graph.
            del variable.ringreduce_reduced
        return True if mark.local or mark.gradient() is gradient else None

    def has_known_history(self, gradient: Any, variable: Any, process_set: ProcessSet) -> bool:
        mark: _Mark | None = getattr(variable, "ringreduce_reduced", None)
        if mark is None or mark.process_set is not process_set or mark.local:
            return True
        return any(each is mark.values() for each in internals.ancestry(self._values(gradient)))

    def _values(self, gradient: Any) -> Any:
        return gradient.values if self.is_sparse(gradient) else gradient

    def differ(self, gradients: Sequence[Any], process_set: ProcessSet, must: bool) -> Any:
        sums, sizes = [], []
        for gradient in gradients:
            flat = tf.cast(tf.reshape(self._values(gradient), [-1]), "float32")
            # Order matters, and the sum stays near the norm, so a large tensor cannot hide a difference.
            weights = tf.cast(tf.range(tf.size(flat)) % 61, "float32") - 29.5
            sums.append(tf.reduce_sum(flat * weights) / 32)
            sizes.append(tf.sqrt(tf.reduce_sum(tf.square(flat))))
        own = tf.stack([sums, sizes])
        most, negated_least = self.allreduce(
            [own, -own], Reduction(process_set, ReduceOp.Max), "gradients alike"
        )
        alike = tf.reduce_all(most + negated_least <= _ROUNDING * most[1])
        if must:  # Zeros are their own sum. The op's result is used so that no update comes before it.
            matters = tf.cast(tf.logical_and(alike, tf.reduce_any(most[1] > 0)), tf.int32)
            refused = Peers(number_of(process_set)).number("doubt", inputs=[matters])
            alike = tf.logical_and(alike, tf.equal(refused, 0))
        return tf.logical_not(alike)


def allreduce_slices(peers: Peers, slices: Any, op: int) -> Any:
    """Every rank's rows, not coalesced."""
    if op not in (ReduceOp.Average, ReduceOp.Sum):
        raise NotImplementedError(
            "IndexedSlices can only be summed or averaged. Pass tf.convert_to_tensor(slices), or "
            "sparse_as_dense=True."
        )
    if peers.compiled:  # XLA cannot gather a number of rows that differs between the ranks.
        (total,) = peers.allreduce([slices], op, 1, 1)
        return tf.IndexedSlices(total, tf.range(tf.shape(total)[0]), slices.dense_shape)
    values, indices = peers.allgather([slices.values, tf.cast(slices.indices, tf.int64)])
    if op == ReduceOp.Average:
        size = tf.cast(peers.number("query", "size"), values.dtype)
        values = tf.truncatediv(values, size) if values.dtype.is_integer else values / size
    return tf.IndexedSlices(values, tf.cast(indices, slices.indices.dtype), slices.dense_shape)


TENSORFLOW = TensorFlow()
as_written = TENSORFLOW.as_written
