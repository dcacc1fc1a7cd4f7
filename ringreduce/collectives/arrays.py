"""NumPy and CuPy arrays. CuPy is never imported here: whoever has such an array has done that."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ringreduce._native import address_of
from ringreduce.collectives.framework import Description, Framework, unsupported_dtype
from ringreduce.dtypes import DTYPES
from ringreduce.transports.cuda.gpu import using


class Arrays(Framework):
    def unpack(self, tensor: Any, writable: bool) -> tuple[Any, int, Description]:
        if type(tensor) is not np.ndarray:
            if _is_cupy(tensor):
                dense = tensor if tensor.flags.c_contiguous else tensor.copy()
                return dense, dense.data.ptr, (_name(tensor.dtype), tensor.shape, "cuda")
            tensor = _as_array(tensor, writable)
        flags = tensor.flags
        if writable and not flags.writeable:
            raise ValueError("the array is read-only. Use the form without the underscore, or pass a copy.")
        name = _name(tensor.dtype)
        dense = tensor if flags.c_contiguous and flags.aligned else tensor.copy()
        return dense, address_of(dense), (name, tensor.shape, "cpu")

    def allocate(self, like: Any, shape: Sequence[int] | None = None) -> tuple[Any, int]:
        if isinstance(like, np.ndarray):
            array = np.empty(like.shape if shape is None else shape, like.dtype)
            return array, address_of(array)
        with like.device:
            on_device = sys.modules["cupy"].empty(like.shape if shape is None else shape, like.dtype)
        return on_device, on_device.data.ptr

    def assign(self, target: Any, source: Any) -> None:
        with nullcontext() if isinstance(target, np.ndarray) else target.device:
            target[...] = source

    def streams(self, tensors: Sequence[Any]) -> list[_CupyStream]:
        return list(map(_CupyStream, {tensor.device.id for tensor in tensors}))

    def counts(self, values: Sequence[int]) -> Any:
        return np.array(values, np.int32 if max(values) < 2**31 else np.int64)


ARRAYS = Arrays()


class _CupyStream:
    def __init__(self, device: int) -> None:
        self._stream = sys.modules["cupy"].cuda.get_current_stream(device)
        self.device = device
        self.handle: int = self._stream.ptr

    def latest(self) -> _CupyStream:
        return _CupyStream(self.device)

    def entered(self) -> AbstractContextManager[object]:
        return using(sys.modules["cupy"], self._stream)

    def diverted(self, handle: int) -> AbstractContextManager[object]:
        return nullcontext()


def _is_cupy(tensor: object) -> bool:
    return "cupy" in sys.modules and isinstance(tensor, sys.modules["cupy"].ndarray)


def _as_array(tensor: Any, writable: bool) -> Any:
    kind = type(tensor)
    if kind.__module__.startswith("torch"):
        raise TypeError("this is a PyTorch tensor. Use `import ringreduce.torch as hvd` for those.")
    if kind.__module__.startswith("numpy.ma"):
        raise TypeError("a masked array would lose its mask. Pass array.filled(value).")
    if writable and not isinstance(tensor, np.ndarray):
        raise TypeError(f"a {kind.__name__} cannot be changed in place. Use the form without the underscore.")
    return np.asarray(tensor)


@functools.lru_cache(maxsize=64)
def _name(dtype: np.dtype[Any]) -> str:
    if dtype.name not in DTYPES or not dtype.isnative:
        raise unsupported_dtype(dtype)
    return dtype.name
