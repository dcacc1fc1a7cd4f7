"""The reduction operations, and what each means for each dtype."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from ringreduce._native import Operation, Reduction
from ringreduce.coordinator.signature import Signature
from ringreduce.dtypes import DTYPES, DType

T = TypeVar("T")


class ReduceOp(enum.IntEnum):
    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


_OPERATIONS = {
    "Average": Operation.sum,
    "Sum": Operation.sum,
    "Min": Operation.min,
    "Max": Operation.max,
    "Product": Operation.product,
}


def check(op: object, prescale: float, postscale: float, dtypes: Iterable[str]) -> tuple[str, float, float]:
    """The op's name and the two factors, as they go into a signature."""
    if op not in list(ReduceOp):
        raise ValueError(f"op must be one of {', '.join(each.name for each in ReduceOp)}, not {op!r}.")
    name = ReduceOp(op).name  # type: ignore[arg-type]
    prescale, postscale = float(prescale), float(postscale)
    if not (math.isfinite(prescale) and math.isfinite(postscale)):
        raise ValueError(f"the scale factors must be finite, not {prescale} and {postscale}.")
    kinds = {DTYPES[dtype].kind for dtype in dtypes}
    if "complex" in kinds and name in ("Min", "Max"):
        raise ValueError(f"complex numbers have no {name}. Reduce their absolute values or their parts.")
    if name == "Adasum" and kinds - {"float"}:
        raise ValueError("Adasum needs floating-point tensors. Convert them, or use another op.")
    if "bool" in kinds and (prescale, postscale) != (1, 1):
        raise ValueError("bool tensors cannot be scaled. Convert them to a numeric dtype first.")
    return name, prescale, postscale


@functools.lru_cache(maxsize=256)
def reduction(op: str, dtype_name: str, ranks: int, scale: float, wire: str = "") -> Reduction | None:
    """None for the average of integers, which the kernels cannot hold: see exact_average."""
    dtype = DTYPES[dtype_name]
    if dtype.kind == "bool":  # An average that is truncated is true only if all terms are.
        return Reduction(dtype.element, Operation.max if op in ("Sum", "Max") else Operation.min, 1, 1)
    if dtype.kind == "integer" and op == "Average":
        return None
    element = dtype.element if op == "Product" else dtype.part
    narrow = wire and dtype_name in ("float32", "float64") and _OPERATIONS[op] == Operation.sum
    divisor = ranks if op == "Average" else 1
    return Reduction(element, _OPERATIONS[op], divisor, scale, DTYPES[wire].element if narrow else element)


def with_reduction(rule: Callable[..., T], signature: Signature) -> Callable[..., T]:
    """Pass on the signature's op and factors."""
    op = ReduceOp[signature.op]
    return functools.partial(rule, op=op, prescale=signature.prescale, postscale=signature.postscale)


def scaling(dtype_name: str, factor: float) -> Reduction:
    return Reduction(DTYPES[dtype_name].part, Operation.sum, 1, factor)


def neutral(op: str, dtype: DType) -> np.ndarray:
    """The bytes of the element that changes nothing. It counts as zero in an average."""
    lowest, highest = dtype.limits()
    return np.frombuffer(dtype.encode({"Min": highest, "Max": lowest, "Product": 1}.get(op, 0)), np.uint8)
