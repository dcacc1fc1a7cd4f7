"""Every private name of TensorFlow's that we lean on. tests/tensorflow/check_internals.py guards them."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_library
from tensorflow.python.ops import control_flow_util
from tensorflow.python.util import tf_stack

DIRECTORY = os.path.dirname(tf.__file__)
VERSION = tuple(map(int, tf.__version__.split(".")[:2]))

call_module = xla.call_module


def apply_op(op: str, inputs: Sequence[Any], dtypes: Sequence[Any], spec: str, name: str | None) -> list[Any]:
    inputs = list(inputs)
    types_in, types_out = [t.dtype.as_datatype_enum for t in inputs], [d.as_datatype_enum for d in dtypes]
    attributes = "Tin", types_in, "Tout", types_out, "spec", spec
    if tf.executing_eagerly():
        results = execute.execute(op, len(dtypes), inputs, attributes, context.context())
    else:
        results = op_def_library.apply_op(op, name, inputs=inputs, Tout=dtypes, spec=spec)
        inputs = results[0].op.inputs  # As this graph has captured them.
    if execute.must_record_gradient():
        execute.record_gradient(op, inputs, attributes, results)
    return list(results)


def is_compiling() -> bool:
    """Whether the code being traced is for XLA."""
    graph = tf.compat.v1.get_default_graph()
    return not tf.executing_eagerly() and bool(control_flow_util.GraphOrParentsInXlaContext(graph))


def keeps_program_order() -> bool:
    """Not so in a v1 graph, or in the backward pass of a tf.function that is differentiated from outside."""
    if tf.executing_eagerly():
        return True
    eager_outside = tf.compat.v1.executing_eagerly_outside_functions()
    return bool(eager_outside) and all(graph._add_control_dependencies for graph in _functions_being_traced())


def _functions_being_traced() -> Iterator[Any]:
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        yield graph
        graph = graph.outer_graph


def ancestry(tensor: Any) -> Iterator[Any]:
    """The tensor and, in a graph, those that it is computed from, nearest first."""
    queue, seen = deque([tensor]), {id(tensor)}
    while queue:
        yield (tensor := queue.popleft())
        if not tf.is_symbolic_tensor(tensor):
            continue
        sources = list(tensor.op.inputs)
        if not sources:  # A branch of a cond sees the tensors around it through placeholders.
            sources = [outer for outer, inner in getattr(tensor.graph, "captures", ()) if inner is tensor]
        queue.extend(each for each in sources if id(each) not in seen)
        seen.update(map(id, sources))


def source_lines() -> Iterator[tuple[str, int]]:
    """The stack from here outward, as it was written before AutoGraph rewrote it."""
    frames = reversed(list(tf_stack.extract_stack()))
    # Lambdas are not mapped back, and their temporary files have another name on each rank.
    return ((each.filename, each.lineno) for each in frames if "__autograph_generated" not in each.filename)
