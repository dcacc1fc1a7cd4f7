"""The compressors, for PyTorch's tensors."""

from __future__ import annotations

from typing import Any

import torch

from ringreduce.collectives.compression import Compressor as Compressor
from ringreduce.collectives.compression import Narrowing
from ringreduce.torch.powersgd import PowerSGD


class _Narrowing(Narrowing):
    @staticmethod
    def dtype_name(tensor: torch.Tensor) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    @staticmethod
    def cast(tensor: torch.Tensor, dtype: Any) -> torch.Tensor:
        return tensor.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)


class FP16Compressor(_Narrowing):
    wire = "float16"


class BF16Compressor(_Narrowing):
    wire = "bfloat16"


NoneCompressor = Compressor


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    powersgd = PowerSGD
