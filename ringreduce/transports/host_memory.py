"""Local work on buffers in the CPU's memory."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from ringreduce._native import Buffer, Reduction, address_of, combine, copy


class HostMemory:
    arrays: ModuleType = np

    def buffer(self, array: Any) -> Buffer:
        return Buffer.at(address_of(array), array.nbytes)

    def copy(self, target: Buffer, source: Buffer) -> None:
        copy(target, source)

    def scale(self, target: Buffer, source: Buffer, how: Reduction) -> None:
        combine(target, [(source, 1)], how)


HOST = HostMemory()


class Scratch:
    """Memory that costs nothing until it is written."""

    def __init__(self, size: int) -> None:
        self._array = np.empty(size, np.uint8)
        self.buffer = HOST.buffer(self._array)

    def first(self, size: int) -> Buffer:
        return self.buffer.slice(0, size)
