"""Sending fewer bytes: in 16 bits, which the transports do, or through a compressor of the user's."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from ringreduce import runtime


class Compressor:
    """Subclass it to compress in your own way. This one changes nothing."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """The tensor to reduce, and whatever `decompress` will need."""
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class Narrowing(Compressor):
    """Asks the transports for 16 bits. Collectives call its two methods only if a subclass changes one.

    The two hooks suit NumPy and CuPy; other front ends replace them.
    """

    wire: str

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        wider = cls.dtype_name(tensor) in ("float32", "float64")
        return cls.cast(tensor, cls.wire) if wider else tensor, tensor.dtype

    @classmethod
    def decompress(cls, tensor: Any, ctx: Any) -> Any:
        return tensor if tensor.dtype == ctx else cls.cast(tensor, ctx)

    @staticmethod
    def dtype_name(tensor: Any) -> str:
        return str(tensor.dtype)

    @staticmethod
    def cast(tensor: Any, dtype: Any) -> Any:
        """`dtype` is a name, or the framework's own."""
        if isinstance(dtype, str) and dtype == "bfloat16":
            importlib.import_module("ml_dtypes")  # It teaches NumPy the name.
        return tensor.astype(dtype)


class FP16Compressor(Narrowing):
    wire = "float16"


class BF16Compressor(Narrowing):
    wire = "bfloat16"


class Compression:
    none = Compressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor

    @staticmethod
    def powersgd(*args: Any, **options: Any) -> Any:
        raise misplaced_powersgd()


def misplaced_powersgd() -> ValueError:
    return ValueError(
        f"{this_rank()}PowerSGD carries an error from step to step, and so works only in ringreduce.torch's "
        "DistributedOptimizer, with op=Average or op=Sum. Use Compression.bf16 or Compression.fp16 here."
    )


def this_rank() -> str:
    return f"rank {runtime.rank()}: " if runtime.is_initialized() else ""


def wire_of(compression: Any) -> str | None:
    """The dtype to ask the transports for; "" for none, and None if the compressor's methods must run."""
    if compression is Compressor:
        return ""
    methods = [getattr(compression, name, None) for name in ("compress", "decompress")]
    if not all(map(callable, methods)):
        raise TypeError(
            f"{this_rank()}compression must be one of hvd.Compression's, or have compress() and "
            f"decompress(), not {compression!r}."
        )
    built_in = [vars(Narrowing)[name].__func__ for name in ("compress", "decompress")]
    return compression.wire if [getattr(each, "__func__", None) for each in methods] == built_in else None


def compressed(
    reduce: Callable[[Sequence[Any], str], list[Any]], tensors: Sequence[Any], compression: Any
) -> list[Any]:
    """`reduce` takes the tensors, and the dtype to ask the transports for."""
    if (wire := wire_of(compression)) is not None:
        return reduce(tensors, wire)
    packed = [compression.compress(tensor) for tensor in tensors]
    results = reduce([tensor for tensor, _ in packed], "")
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, packed, strict=True)]
