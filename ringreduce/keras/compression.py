"""The compressors, on any back end."""

from __future__ import annotations

import sys
from typing import Any

import keras

from ringreduce.collectives import compression
from ringreduce.collectives.compression import Compressor as Compressor


class _Narrowing(compression.Narrowing):
    @staticmethod
    def dtype_name(tensor: Any) -> str:
        return str(keras.backend.standardize_dtype(tensor.dtype))

    @staticmethod
    def cast(tensor: Any, dtype: Any) -> Any:
        tf = sys.modules.get("tensorflow")  # ringreduce.tensorflow comes here whatever Keras's back end is.
        cast = tf.cast if tf is not None and isinstance(tensor, tf.Tensor) else keras.ops.cast
        return cast(tensor, keras.backend.standardize_dtype(dtype))


class FP16Compressor(_Narrowing):
    wire = "float16"


class BF16Compressor(_Narrowing):
    wire = "bfloat16"


NoneCompressor = Compressor


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    powersgd = staticmethod(compression.Compression.powersgd)
