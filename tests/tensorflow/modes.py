"""The ways in which TensorFlow runs code."""

import pytest
import tensorflow as tf

from ringreduce.tensorflow.internals import VERSION

needs_xla = pytest.mark.skipif(VERSION < (2, 21), reason="this XLA has no foreign function interface")
TRACED = ["function", pytest.param("xla", marks=needs_xla)]
TF2 = ["eager", *TRACED]


def traced(mode, function, **options):
    return function if mode == "eager" else tf.function(function, jit_compile=mode == "xla", **options)


def run(mode, function, *arrays):
    """`function` of tensors with these values. In graphs, their first dimensions are not known."""
    specs = [tf.TensorSpec([None, *array.shape[1:]] if array.ndim else [], array.dtype) for array in arrays]
    if mode != "v1":
        results = traced(mode, function, input_signature=specs)(*map(tf.constant, arrays))
        return tf.nest.map_structure(lambda each: each.numpy(), results)
    # With one thread, an op that blocked it would deadlock ranks that run theirs in different orders.
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        return session.run(function(*inputs), dict(zip(inputs, arrays, strict=True)))
