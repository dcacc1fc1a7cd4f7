"""The element types, by the names that NumPy, CuPy and PyTorch share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ringreduce._native import Element


@dataclass(frozen=True)
class DType:
    name: str
    kind: Literal["bool", "integer", "float", "complex"]
    size: int
    element: Element  # What the kernels take it for.
    part: Element  # The same, but one half of a complex number.

    def limits(self) -> tuple[float, float]:
        if self.kind == "integer":
            return np.iinfo(self.name).min, np.iinfo(self.name).max
        return (0, 1) if self.kind == "bool" else (-np.inf, np.inf)

    def encode(self, value: float) -> bytes:
        if self.name == "bfloat16":  # NumPy lacks it.
            return np.uint16(np.float32(value).view(np.uint32) >> 16).tobytes()
        return np.array(value, self.name).tobytes()


def _real(name: str, kind: Literal["integer", "float"], size: int) -> DType:
    return DType(name, kind, size, Element[name], Element[name])


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", "bool", 1, Element.uint8, Element.uint8),
        *(_real(f"{sign}int{8 * size}", "integer", size) for sign in ("", "u") for size in (1, 2, 4, 8)),
        _real("float16", "float", 2),
        _real("bfloat16", "float", 2),
        _real("float32", "float", 4),
        _real("float64", "float", 8),
        DType("complex64", "complex", 8, Element.complex64, Element.float32),
        DType("complex128", "complex", 16, Element.complex128, Element.float64),
    )
}
LARGEST_ELEMENT = max(dtype.size for dtype in DTYPES.values())
