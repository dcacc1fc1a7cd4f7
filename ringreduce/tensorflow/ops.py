"""Registers our ops with the TensorFlow in this process, and runs them or puts them into its graphs."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from ringreduce.coordinator.request import look_past
from ringreduce.tensorflow import _kernels, internals, kernel
from ringreduce.tensorflow.spec import KINDS, Spec, op_type

_OLDEST = (2, 16)
_LIBRARIES = tuple(
    directory + os.sep
    for directory in (
        internals.DIRECTORY,
        os.path.dirname(keras.__file__),
        os.path.dirname(os.path.dirname(__file__)),
    )
)


def _register() -> None:
    refusal = f"ringreduce cannot work with TensorFlow {tf.__version__}"
    if not _OLDEST <= internals.VERSION < (3, 0):
        raise ImportError(f"{refusal}. Install TensorFlow 2.16 or a later 2.x.")
    try:
        library = os.path.join(internals.DIRECTORY, "libtensorflow_framework.so.2")
        _kernels.open_tensorflow(library, internals.VERSION < (2, 22))
        _kernels.set_handler(kernel.serve)
        for kind, same_shape in KINDS.items():
            _kernels.register_op(op_type(kind), same_shape)
    except RuntimeError as error:
        raise ImportError(f"{refusal}: {error}. Install one of the wheels from 2.16 to 2.22.") from None
    look_past(internals.DIRECTORY)


_register()


def apply(spec: Spec, inputs: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
    if not tf.executing_eagerly():
        spec = located(spec)._replace(ordered=internals.keeps_program_order())
    node = spec.name and re.sub(r"^[^A-Za-z0-9.]|[^A-Za-z0-9_.]", ".", spec.name)
    try:
        return internals.apply_op(op_type(spec.kind), inputs, dtypes, spec.encode(), node)
    except tf.errors.CancelledError as error:
        raise kernel.interruptions.pop(threading.get_ident(), error) from None


def located(spec: Spec) -> Spec:
    """With the user's line, which is no longer on the stack when a graph runs."""
    file, line = next((at for at in internals.source_lines() if not at[0].startswith(_LIBRARIES)), ("", 0))
    return spec._replace(file=file, line=line)
