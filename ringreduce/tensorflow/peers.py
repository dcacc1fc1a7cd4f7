"""The collectives on dense tensors, with their shapes and gradients."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ringreduce import runtime
from ringreduce.collectives import gradients
from ringreduce.collectives import ops as reductions
from ringreduce.collectives.framework import unsupported_dtype
from ringreduce.collectives.operands import rows_of
from ringreduce.tensorflow import internals, ops, xla
from ringreduce.tensorflow.buffers import NAMES
from ringreduce.tensorflow.spec import KINDS, Spec, op_type, process_set_of

Tensors = Sequence[Any]


class Peers:
    """Makes ops on one process set. `compiled` is for gradients, which are traced after XLA's scope ends."""

    def __init__(
        self,
        process_set: int = 0,
        name: str | None = None,
        ignore_name_scope: bool = False,
        overlap: bool = False,
        compiled: bool = False,
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"{_subject('a collective')}: name must be a str or None, not {name!r}.")
        self._spec = Spec("", process_set, (), name, ignore_name_scope, overlap)
        self.compiled = compiled or internals.is_compiling()
        self.size: Any = None  # Only for the gradient of reducescatter.

    def allreduce(
        self, tensors: Tensors, op: int, prescale: float, postscale: float, purpose: str = "", wire: str = ""
    ) -> list[Any]:
        tensors = _dense("allreduce", tensors)
        how = *_reduction("allreduce", tensors, op, prescale, postscale), wire, False, False, purpose
        return self._apply("allreduce", how, tensors, tensors)

    def broadcast(self, tensors: Tensors, root_rank: int) -> list[Any]:
        tensors = _dense("broadcast", tensors)
        return self._apply("broadcast", (operator.index(root_rank),), tensors, tensors)

    def allgather(self, tensors: Tensors) -> list[Any]:
        tensors = _dense("allgather", tensors)
        results = [self._with_rows("allgather", each, lambda rows: rows * self._ranks()) for each in tensors]
        bounds = self._result(tf.int64, [len(tensors), 2])
        return self._apply("allgather", (), tensors, [*results, bounds])[:-1]

    def alltoall(self, tensor: Any, splits: Any) -> Any:
        return self.alltoall_with_splits(tensor, splits)[0]

    def alltoall_with_splits(self, tensor: Any, splits: Any) -> list[Any]:
        inputs = _dense("alltoall", [tensor] if splits is None else [tensor, splits])
        counts = self._result(tf.int32, [self._ranks() if self.compiled else None])
        return self._apply(
            "alltoall", (), inputs, [self._with_rows("alltoall", inputs[0], lambda r: r), counts]
        )

    def reducescatter(
        self, tensors: Tensors, op: int, prescale: float, postscale: float, wire: str
    ) -> list[Any]:
        def share(rows: Any) -> Any:
            own: Any = process_set_of(self._spec.process_set).rank()
            return (rows + self._ranks() - 1 - own) // self._ranks()

        tensors = _dense("reducescatter", tensors)
        how = *_reduction("reducescatter", tensors, op, prescale, postscale), wire
        results = [self._with_rows("reducescatter", each, share) for each in tensors]
        return self._apply("reducescatter", how, tensors, results)

    def number(self, kind: str, *how: Any, inputs: Tensors = ()) -> Any:
        return self._apply(kind, how, inputs, [self._result(tf.int32, [])])[0]

    def keep_if(self, condition: Any, tensor: Any) -> Any:
        return tf.where(condition, tensor, tf.zeros_like(tensor))

    def part(self, suffix: str) -> Peers:
        """For one of several ops that make up a named call."""
        peers = copy.copy(self)
        peers._spec = self._spec._replace(name=self._spec.name and f"{self._spec.name}.{suffix}")
        return peers

    def _ranks(self) -> int:
        process_set = process_set_of(self._spec.process_set)
        return process_set.size() or runtime.size()

    def _result(self, dtype: Any, shape: Any) -> Any:
        return tf.zeros(shape, dtype) if self.compiled else tf.TensorSpec(shape, dtype)

    def _with_rows(self, kind: str, like: Any, compiled_rows: Callable[[Any], Any]) -> Any:
        if like.shape.rank == 0:
            try:
                rows_of(("", (), ""))
            except ValueError as error:
                raise ValueError(f"{_subject(kind)}: {error}") from None
        if not self.compiled or like.shape.rank is None:
            return tf.TensorSpec(tf.TensorShape([None]).concatenate(like.shape[1:]), like.dtype)
        rows, *rest = (tf.shape(like)[axis] if n is None else n for axis, n in enumerate(like.shape))
        return tf.zeros([compiled_rows(rows), *rest], like.dtype)

    def _apply(self, kind: str, how: tuple[Any, ...], inputs: Tensors, like: Tensors) -> list[Any]:
        if not inputs and kind in _RULES:
            return []
        spec = self._spec._replace(kind=kind, how=how)
        if self.compiled:
            results = xla.apply(spec, inputs, like)
            return _attach_gradient(spec, inputs, results) if kind in _RULES else results
        results = ops.apply(spec, inputs, [each.dtype for each in like])
        if not KINDS[kind] and not tf.executing_eagerly():
            for result, expected in zip(results, like, strict=True):
                result.set_shape(expected.shape)
        return results


def _subject(kind: str) -> str:
    return f"{kind} on rank {runtime.rank()}" if runtime.is_initialized() else kind


def _dense(kind: str, values: Tensors) -> list[Any]:
    tensors = [each if isinstance(each, tf.Tensor) else tf.convert_to_tensor(each) for each in values]
    for dtype in {each.dtype for each in tensors} - NAMES.keys():
        if dtype.base_dtype not in NAMES:
            raise TypeError(f"{_subject(kind)}: {unsupported_dtype(dtype.name)}")
        return _dense(kind, list(map(tf.identity, tensors)))  # References to v1 variables.
    return tensors


def _reduction(kind: str, tensors: Tensors, op: int, prescale: float, postscale: float) -> tuple[Any, ...]:
    try:
        dtypes = (NAMES[dtype] for dtype in {each.dtype for each in tensors})
        _, prescale, postscale = reductions.check(op, prescale, postscale, dtypes)
    except ValueError as error:
        raise ValueError(f"{_subject(kind)}: {error}") from None
    return int(op), prescale, postscale


def _reducescatter_rule(peers: Peers, upstream: Tensors, how: tuple[Any, ...]) -> list[Any]:
    downstream: dict[int, Any] = {}
    for dtype in dict.fromkeys(each.dtype for each in upstream):  # The size must have the gradients' dtype.
        alike = {index: each for index, each in enumerate(upstream) if each.dtype == dtype}
        peers.size = tf.cast(peers.number("query", "size"), dtype)
        downstream.update(zip(alike, gradients.reducescatter(peers, list(alike.values()), *how), strict=True))
    return [downstream[index] for index in range(len(upstream))]


# Each takes the peers, the gradients, their places among the results, the op's last result, and spec.how.
_RULES: dict[str, Callable[[Peers, Tensors, list[int], Any, tuple[Any, ...]], list[Any]]] = {
    "allreduce": lambda peers, upstream, places, last, how: gradients.allreduce(peers, upstream, *how[:3]),
    "broadcast": lambda peers, upstream, places, last, how: gradients.broadcast(
        peers, upstream, tf.equal(peers.number("query", "rank"), how[0])
    ),
    "allgather": lambda peers, upstream, places, last, how: gradients.allgather(
        peers, upstream, [slice(last[place, 0], last[place, 1]) for place in places]
    ),
    "alltoall": lambda peers, upstream, places, last, how: gradients.alltoall(peers, upstream, last),
    "reducescatter": lambda peers, upstream, places, last, how: _reducescatter_rule(peers, upstream, how[:3]),
}


def _differentiate(spec: Spec, inputs: Tensors, results: Tensors, upstream: Tensors, compiled: bool) -> Any:
    places = [index for index, each in enumerate(inputs) if each.dtype.is_floating or each.dtype.is_complex]
    downstream: list[Any] = [None] * len(inputs)
    if places:
        dense = _dense(
            spec.kind, [tf.zeros_like(results[i]) if upstream[i] is None else upstream[i] for i in places]
        )
        peers = Peers(spec.process_set, spec.name, spec.ignore_name_scope, compiled=compiled).part("gradient")
        for place, each in zip(
            places, _RULES[spec.kind](peers, dense, places, results[-1], spec.how), strict=True
        ):
            each.set_shape(inputs[place].shape)
            downstream[place] = each
    return downstream


def _attach_gradient(spec: Spec, inputs: Tensors, results: Tensors) -> list[Any]:
    known = list(results)
    if spec.kind == "allgather":  # XLA must know the bounds of a slice when it compiles.
        own: Any = process_set_of(spec.process_set).rank()
        known[-1] = tf.stack([tf.shape(each)[0] * [own, own + 1] for each in inputs])

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def attached(*_: Any) -> Any:
        return results, lambda *upstream: _differentiate(spec, inputs, known, upstream, compiled=True)

    return list(attached(*inputs))


def _op_gradient(op: Any, *upstream: Any) -> Any:
    return _differentiate(Spec.decode(op.get_attr("spec")), op.inputs, op.outputs, upstream, compiled=False)


for _kind in KINDS:
    if _kind in _RULES:
        tf.RegisterGradient(op_type(_kind))(_op_gradient)
    else:
        tf.no_gradient(op_type(_kind))
