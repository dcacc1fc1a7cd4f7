"""Local work on buffers in a GPU's memory. It is queued on CuPy's current stream."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ringreduce._native import Buffer, Element, Reduction

SOURCE = Path(__file__).with_name("kernels.cu")
OPTIONS = ("--std=c++17", "--device-int128")
KERNELS = ("copy_pieces", *(f"combine_{element.name}" for element in Element))

# As in kernels.cu.
_MOST_PIECES = 120
_TILE_BYTES = 16 << 10
_JOB = np.dtype(
    [
        ("pieces", "u8", (_MOST_PIECES, 4)),
        ("counts", "u8", 4),  # Pieces, terms, stride and operation.
        ("factors", "f8", 3),  # Weight, divisor and scale.
    ]
)
_THREADS = 256

Piece = tuple[int, int, int]  # The target's address, the source's, and the size.


class DeviceMemory:
    """Pinned host memory will do for either side, because the GPU reaches it at the same address."""

    def __init__(self, cupy: Any, stream: int) -> None:
        self.arrays = cupy
        self._stream = stream
        module = cupy.RawModule(code=SOURCE.read_text(), options=OPTIONS)
        self._kernels = {name: module.get_function(name) for name in KERNELS}

    def buffer(self, array: Any) -> Buffer:
        return Buffer.at(array.data.ptr, array.nbytes)

    def copy(self, target: Buffer, source: Buffer) -> None:
        pieces = [piece for piece in _pieces(target, source) if piece[0] != piece[1]]
        if len(pieces) == 1:
            runtime = self.arrays.cuda.runtime
            runtime.memcpyAsync(*pieces[0], runtime.memcpyDefault, self._stream)
        else:
            self._launch("copy_pieces", pieces, (0, 0, 0), (1, 1, 1))

    def scale(self, target: Buffer, source: Buffer, how: Reduction) -> None:
        self.combine(target, source, how)

    def combine(
        self,
        target: Buffer,
        first: Buffer,
        how: Reduction,
        weight: float = 1,
        terms: int = 1,
        stride: int = 0,
    ) -> None:
        """Reduce terms that lie `stride` bytes apart. Floats are first multiplied by `weight`."""
        if terms == 1 and weight == how.divisor and how.scale == 1:
            return self.copy(target, first)
        self._launch(
            f"combine_{how.element.name}",
            list(_pieces(target, first)),
            (terms, stride, how.operation.value),
            (weight, how.divisor, how.scale),
        )

    def _launch(
        self, kernel: str, pieces: list[Piece], counts: tuple[int, ...], factors: tuple[float, ...]
    ) -> None:
        for at in range(0, len(pieces), _MOST_PIECES):
            rows, tiles = [], 0
            for piece in pieces[at : at + _MOST_PIECES]:
                rows.append((*piece, tiles))
                tiles += -(-piece[2] // _TILE_BYTES)
            job = np.zeros(1, _JOB)  # CuPy passes a NumPy array of one element by value.
            job["pieces"][0, : len(rows)] = rows
            job["counts"], job["factors"] = (len(rows), *counts), factors
            self._kernels[kernel]((tiles,), (_THREADS,), (job,))


def _pieces(target: Buffer, source: Buffer) -> Iterator[Piece]:
    """The stretches that are contiguous on both sides, as far as the shorter one goes."""
    sources = iter(source.runs())
    origin = available = 0
    for address, wanted in target.slice(0, source.size).runs():
        while wanted:
            if not available:
                origin, available = next(sources)
            size = min(wanted, available)
            yield address, origin, size
            address, wanted = address + size, wanted - size
            origin, available = origin + size, available - size
