"""The memory of a running op, as the collectives see it."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from itertools import count, islice
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ringreduce.collectives.framework import Description, Framework
from ringreduce.dtypes import DTYPES
from ringreduce.tensorflow._kernels import Call

NAMES = {tf.as_dtype(name): name for name in DTYPES}

_BY_NUMBER = {dtype.as_datatype_enum: name for dtype, name in NAMES.items()}
_BY_XLA_NUMBER = {
    **dict(enumerate(("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"), 1)),
    10: "float16",
    11: "float32",
    12: "float64",
    15: "complex64",
    16: "bfloat16",
    18: "complex128",
}

Operand = tuple[int, int, Description]  # Its place among the op's inputs, its address, and what it is.


class Buffers(Framework):
    """Its tensors are Operands. A result takes the place of the input that it is like."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._described = _describe(call.layout, call.compiled)
        self._targets = call.targets
        self.operands: list[Operand] = list(zip(count(), call.sources, self._described))
        self.misfits: list[NDArray[np.uint8]] = []  # Results for which XLA had planned another shape.

    def unpack(self, tensor: Operand, writable: bool) -> Operand:
        return tensor

    def allocate(self, like: int, shape: Sequence[int] | None = None) -> tuple[int, int]:
        if shape is None:
            return like, self._targets[like]
        address = self._call.allocate(like, shape)
        if not address and all(shape):  # The other ranks still need our part in the transfer.
            self.misfits.append(np.empty(math.prod(shape) * DTYPES[self._described[like][0]].size, np.uint8))
            address = self.misfits[-1].ctypes.data
        return like, address

    def assign(self, target: Any, source: Any) -> None:
        raise TypeError("TensorFlow's tensors cannot be changed in place.")

    def streams(self, tensors: Sequence[Any]) -> list[Any]:
        return []

    def counts(self, values: Sequence[int]) -> NDArray[np.int32]:
        return np.array(values, np.int32)

    def read(self, index: int) -> NDArray[Any]:
        _, address, (dtype, shape, _) = self.operands[index]
        data = ctypes.string_at(address, math.prod(shape) * DTYPES[dtype].size)
        return np.frombuffer(data, dtype).reshape(shape)

    def write(self, index: int, values: NDArray[Any]) -> None:
        ctypes.memmove(self._call.allocate(index, values.shape), values.tobytes(), values.nbytes)


@functools.lru_cache(maxsize=1024)
def _describe(layout: bytes, compiled: bool) -> list[Description]:
    names = _BY_XLA_NUMBER if compiled else _BY_NUMBER
    numbers = iter(memoryview(layout).cast("q"))
    return [(names[dtype], tuple(islice(numbers, next(numbers))), "cpu") for dtype in numbers]
