"""Sending floats in 16 bits, on any back end."""

from __future__ import annotations

import sys
from typing import Any

import keras

from ringreduce.collectives.compression import Compressor as Compressor


def _operations(tensor: Any) -> tuple[Any, Any, Any]:
    """cast, all and isfinite. ringreduce.tensorflow uses this module whatever Keras's back end is."""
    tf = sys.modules.get("tensorflow")
    if tf is not None and isinstance(tensor, tf.Tensor):
        return tf.cast, tf.reduce_all, tf.math.is_finite
    return keras.ops.cast, keras.ops.all, keras.ops.isfinite


class _Narrowing(Compressor):
    dtype: str

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, str | None]:
        cast, _, _ = _operations(tensor)
        dtype = keras.backend.standardize_dtype(tensor.dtype)
        return (cast(tensor, cls.dtype), dtype) if dtype in ("float32", "float64") else (tensor, None)

    @staticmethod
    def decompress(tensor: Any, ctx: str | None) -> Any:
        cast, _, _ = _operations(tensor)
        return cast(tensor, ctx) if ctx else tensor


class FP16Compressor(_Narrowing):
    """A reduction whose values pass 65504 is repeated without compression."""

    dtype = "float16"

    @staticmethod
    def overflowed(tensor: Any, ctx: str | None) -> Any:
        _, every, is_finite = _operations(tensor)
        return ctx is not None and ~every(is_finite(tensor))


class BF16Compressor(_Narrowing):
    dtype = "bfloat16"


NoneCompressor = Compressor


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
