"""A GradientTape whose gradients are those of all the ranks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ringreduce import runtime
from ringreduce.collectives.compression import Compressor
from ringreduce.collectives.ops import ReduceOp
from ringreduce.diagnostics.replicas import SAMPLES, epsilon_of
from ringreduce.keras.reducer import Reducer
from ringreduce.process_sets import ProcessSet, global_process_set
from ringreduce.tensorflow import internals
from ringreduce.tensorflow.backend import TENSORFLOW, as_written
from ringreduce.tensorflow.peers import Peers
from ringreduce.tensorflow.spec import number_of

_CHECKED_VARIABLES = 4  # They are sampled on every step, because a branch in the graph costs more.

_numbers = itertools.count()
_eager_constant = functools.lru_cache(maxsize=256)(tf.constant)  # TensorFlow 2.16 leaks with each new one.


class _Tape:
    """Whatever it does not define is the wrapped tape's."""

    def __init__(self, tape: Any, reducer: Reducer) -> None:
        self._wrapped = tape._wrapped if isinstance(tape, _Tape) else tape  # type: Any
        self._reducer = reducer

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_wrapped"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._wrapped)  # For isinstance().

    def __enter__(self) -> _Tape:
        self._wrapped.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._wrapped.__exit__(*exception)

    def register_local_source(self, source: Any) -> None:
        """Its gradient stays on this rank."""
        self._reducer.keep_local(source)

    @as_written
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        if isinstance(use_generic_names, str | tf.UnconnectedGradients):  # In its place in tf.GradientTape.
            unconnected_gradients = use_generic_names
        flat = list(map(TENSORFLOW.unwrap, tf.nest.flatten(sources)))
        own = self._wrapped.gradient(target, flat, output_gradients, unconnected_gradients)
        reducer = self._reducer
        reduced = reducer.reduce(reducer.align(own, flat), flat)
        if reducer.takes_part():
            TENSORFLOW.mark_reduced(reduced, flat, reducer)
            _check_replicas(reducer.shared(flat), reducer.process_set)
        return tf.nest.pack_sequence_as(sources, reduced)

    @as_written
    def get_local_and_global_gradients(
        self, target: Any, sources: Any, output_gradients: Any = None, use_generic_names: bool = False
    ) -> tuple[list[Any], list[Any]]:
        """Two lists of pairs of a gradient and its source."""
        flat = tf.nest.flatten(sources)
        shared = set(map(id, self._reducer.shared(list(map(TENSORFLOW.unwrap, flat)))))
        local, common = pairs = [], []  # type: ignore[var-annotated]
        for gradient, source in zip(self.gradient(target, flat, output_gradients), flat, strict=True):
            (common if id(TENSORFLOW.unwrap(source)) in shared else local).append((gradient, source))
        return pairs


def _check_replicas(variables: Sequence[Any], process_set: ProcessSet) -> None:
    """Count a step and, now and then, compare some of the variables."""
    if not internals.keeps_program_order() or not runtime.current_job().settings.check_replicas:
        return
    floats = [v for v in variables if isinstance(v, tf.Variable) and v.dtype.is_floating]
    floats = [variable for variable in floats if variable.shape.num_elements()]
    # An odd step meets kernels and biases alike.
    chosen = floats[:: len(floats) // _CHECKED_VARIABLES | 1][:_CHECKED_VARIABLES]
    if not chosen:
        return
    samples, about = [], []
    constant = _eager_constant if tf.executing_eagerly() else tf.constant
    for variable in chosen:
        size = variable.shape.num_elements()
        places = constant(tuple(range(0, size, size // SAMPLES + 1)), tf.int64)
        flat = tf.raw_ops.Gather(params=tf.reshape(variable, constant((-1,), tf.int32)), indices=places)
        samples.append(tf.cast(flat, tf.float32))
        about += [variable.name, flat.shape[0], epsilon_of(variable.dtype.size == 2)]
    values = tf.stop_gradient(tf.concat(samples, constant(0, tf.int32)))
    # Not id(), which one rank may reuse where another does not.
    model = vars(chosen[0]).setdefault("ringreduce_number", next(_numbers))
    Peers(number_of(process_set)).number("check", model, *about, inputs=[values])


@as_written
def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compressor,
    sparse_as_dense: bool = False,
    op: int = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """A tape whose gradient() is reduced over the ranks. Wrap it before or after it records."""
    how = compression, sparse_as_dense, op, gradient_predivide_factor, process_set, scale_local_gradients
    return _Tape(gradtape, Reducer(TENSORFLOW, *how))


@as_written
def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compressor,
    sparse_as_dense: bool = False,
    op: int = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """Like DistributedGradientTape, but the gradients of `local_layers` stay on each rank."""
    how = compression, sparse_as_dense, op, gradient_predivide_factor, process_set, scale_local_gradients
    return _Tape(gradtape, Reducer(TENSORFLOW, *how, local_layers))
