"""How PyTorch's tensors and random generators go into a commit."""

from __future__ import annotations

import pickle
from typing import Any

import torch

from ringreduce.elastic import generators, packing


def tensor(
    data: bytearray, dtype: str, shape: list[int], order: list[int] | None, device: str, requires_grad: bool
) -> torch.Tensor:
    """Commits refer to it, so its name and its arguments are a stored format.

    `shape` is as the data lies in memory, and `order` says which dimension each of those is.
    """
    flat = torch.frombuffer(data, dtype=getattr(torch, dtype)).to(device, copy=True).view(shape)
    laid_out = flat.permute([order.index(dim) for dim in range(len(order))]) if order else flat
    return laid_out.requires_grad_(requires_grad)


def _reduce(value: torch.Tensor) -> Any:
    unusual = value.layout is not torch.strided or value.is_quantized or value.is_nested or value.is_meta
    if unusual or not value.numel():
        return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    dense, order = value.detach() if value.requires_grad else value, None
    if not dense.is_contiguous():
        dense = dense.permute(order := list(dense.dim_order())).contiguous()
    if not dense.is_cpu or dense.is_conj() or dense.is_neg():
        dense = dense.resolve_conj().resolve_neg().cpu()
    data = pickle.PickleBuffer(dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data)
    # Only the kind of device is kept: after a relaunch the tensor belongs on that rank's own GPU.
    device = "cpu" if value.is_cpu else value.device.type
    dtype = str(value.dtype).removeprefix("torch.")
    return tensor, (data, dtype, list(dense.shape), order, device, value.requires_grad)


def _cuda_state() -> torch.Tensor | None:
    return torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None


def _set_cuda_state(state: torch.Tensor | None) -> None:
    if state is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state)


def register() -> None:
    packing.reducers[torch.Tensor] = _reduce
    generators.GENERATORS["torch"] = torch.get_rng_state, torch.set_rng_state
    generators.GENERATORS["torch.cuda"] = _cuda_state, _set_cuda_state
