"""Sending floats in 16 bits."""

from __future__ import annotations

import torch

from ringreduce.collectives.compression import Compressor as Compressor


class _Narrowing(Compressor):
    dtype: torch.dtype

    @classmethod
    def compress(cls, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
        wider = tensor.is_floating_point() and tensor.element_size() > 2
        return tensor.to(cls.dtype) if wider else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: torch.dtype) -> torch.Tensor:
        return tensor.to(ctx)


class FP16Compressor(_Narrowing):
    """An allreduce whose values pass 65504 is repeated without compression."""

    dtype = torch.float16

    @staticmethod
    def overflowed(tensor: torch.Tensor, ctx: torch.dtype) -> bool:
        if tensor.dtype == ctx or not tensor.numel():
            return False
        return not torch.stack(torch.aminmax(tensor.detach())).isfinite().all()


class BF16Compressor(_Narrowing):
    dtype = torch.bfloat16


NoneCompressor = Compressor


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
