"""PyTorch's tensors, as the collectives see them."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.framework import Description, Framework, unsupported_dtype
from ringreduce.coordinator.request import look_past
from ringreduce.dtypes import DTYPES
from ringreduce.torch import internals

_NAMES = {getattr(torch, name): name for name in DTYPES}
_COMPLEX = {name for dtype, name in _NAMES.items() if dtype.is_complex}

# Touching new memory a small page at a time takes longer than the transfer. NumPy asks for huge pages too.
_LARGE_BYTES = 4 << 20
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)

look_past(os.path.dirname(torch.__file__))


class Tensors(Framework):
    def unpack(self, tensor: Any, writable: bool) -> tuple[torch.Tensor, int, Description]:
        try:  # Each of PyTorch's calls shows in a small collective, so the cause is sought afterwards.
            address, name, shape = tensor.data_ptr(), _NAMES[tensor.dtype], tensor.shape
        except (AttributeError, KeyError, RuntimeError):
            raise _refusal(tensor) from None
        device = "cpu" if tensor.is_cpu else _other_device(tensor)
        if not address and tensor.numel():
            raise _refusal(tensor)
        if writable:  # Autograd must notice if it still needs the old values.
            increment_version(tensor)
        if not tensor.is_contiguous() or tensor.is_neg() or (name in _COMPLEX and tensor.is_conj()):
            tensor = _dense_copy(tensor, writable)
            address = tensor.data_ptr()
        return tensor, address, (name, shape, device)

    def finder(self, like: torch.Tensor, writable: bool) -> Callable[[Any], int]:
        is_alike = internals.likeness([like])

        def find(tensor: torch.Tensor) -> int:
            if getattr(tensor, "is_nested", True) or not is_alike(tensor):
                return 0
            if writable:
                increment_version(tensor)
            return tensor.data_ptr()

        return find

    def allocate(self, like: torch.Tensor, shape: Sequence[int] | None = None) -> tuple[torch.Tensor, int]:
        tensor = torch.empty_like(like) if shape is None else like.new_empty(shape)
        address = tensor.data_ptr()
        if tensor.nbytes >= _LARGE_BYTES and tensor.is_cpu:
            _madvise(address & -mmap.PAGESIZE, tensor.nbytes, mmap.MADV_HUGEPAGE)
        return tensor, address

    def assign(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with torch.inference_mode():  # The one mode in which every kind of tensor may be written.
            target.copy_(source)

    def streams(self, tensors: Sequence[torch.Tensor]) -> list[_Stream]:
        return list(map(_Stream, {tensor.get_device() for tensor in tensors}))

    def counts(self, values: Sequence[int]) -> torch.Tensor:
        return torch.from_numpy(ARRAYS.counts(values))


TENSORS = Tensors()


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The permutation that spares a channels_last tensor its copy; empty if none is needed."""
    if tensor.is_contiguous():
        return ()
    return tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


class _Stream:
    def __init__(self, device: int) -> None:
        self._stream = torch.cuda.current_stream(device)
        self.device = device
        self.handle: int = self._stream.cuda_stream

    def latest(self) -> _Stream:
        return _Stream(self.device)

    def entered(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def diverted(self, handle: int) -> AbstractContextManager[object]:
        return torch.cuda.stream(torch.cuda.ExternalStream(handle, self.device))


def _refusal(tensor: object) -> TypeError:
    if not isinstance(tensor, torch.Tensor):
        return TypeError(f"expected a torch.Tensor, not a {type(tensor).__name__}. Use torch.as_tensor().")
    if tensor.dtype not in _NAMES:
        return unsupported_dtype(tensor.dtype)
    if tensor.is_nested:
        return TypeError("it is a nested tensor. Pass tensor.to_padded_tensor(0), or its parts as a group.")
    if tensor.layout is not torch.strided:
        return TypeError(
            f"its layout is {tensor.layout}. Pass tensor.to_dense(), or use sparse_allreduce_async()."
        )
    return TypeError(f"this {type(tensor).__name__} has no memory of its own. Pass a plain tensor.")


def _other_device(tensor: torch.Tensor) -> str:
    if not tensor.is_cuda:
        raise TypeError(f"the tensor is on {tensor.device}. Move it to the CPU or to a CUDA device.")
    return "cuda"


def _dense_copy(tensor: torch.Tensor, writable: bool) -> torch.Tensor:
    if writable and any(
        not step and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    ):
        raise ValueError(
            "an expanded tensor cannot be changed in place. Use the form without the underscore."
        )
    return tensor.detach().resolve_conj().resolve_neg().contiguous()
