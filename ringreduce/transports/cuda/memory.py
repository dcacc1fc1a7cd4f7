"""Local work on buffers in a GPU's memory. It is queued on CuPy's current stream."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ringreduce._native import Buffer, Element, Reduction

SOURCE = Path(__file__).with_name("kernels.cu")
OPTIONS = ("--std=c++17", "--device-int128")
FLOATS = (Element.float16, Element.bfloat16, Element.float32, Element.float64)
_COMBINE = {element: f"combine_{element.name}" for element in Element}
_SCALE = _COMBINE | {element: f"scale_{element.name}" for element in FLOATS}
_CASTS = ("find_peak", "to_float16", "from_float16", "to_bfloat16", "from_bfloat16")
KERNELS = sorted({"copy_pieces", *_CASTS, *_COMBINE.values(), *_SCALE.values()})

# As in kernels.cu.
_MOST_PIECES = 120
MOST_LISTED_TERMS = 16
_TILE_BYTES = 16 << 10
_COLUMN_BYTES = 8 * _MOST_PIECES
_OFFSETS_AT = 4 * _COLUMN_BYTES
_TAIL = struct.Struct("5Q3d")  # Peak, pieces, terms, stride and operation; weight, divisor and scale.
_TAIL_AT = _OFFSETS_AT + 8 * MOST_LISTED_TERMS
_JOB = np.dtype((np.void, _TAIL_AT + _TAIL.size))
_COLUMNS = [struct.Struct(f"{count}q") for count in range(_MOST_PIECES + 1)]
_THREADS = 256

Pieces = tuple[Sequence[int], Sequence[int], Sequence[int]]  # Targets' addresses, sources', and sizes.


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
        targets, sources, sizes = pieces = _pieces(target, source)
        if targets == sources:
            return
        if len(sizes) == 1:
            runtime = self.arrays.cuda.runtime
            runtime.memcpyAsync(targets[0], sources[0], sizes[0], runtime.memcpyDefault, self._stream)
        else:
            self._launch("copy_pieces", pieces)

    def scale(self, target: Buffer, source: Buffer, how: Reduction, weight: float = 1) -> None:
        """Floats are first multiplied by `weight`."""
        if weight == how.divisor and how.scale == 1:
            return self.copy(target, source)
        self._launch(_SCALE[how.element], _pieces(target, source), (weight, how.divisor, how.scale))

    def find_peak(self, peak: int, source: Buffer) -> None:
        """Put the largest finite magnitude among these float32 at the address `peak`."""
        self.arrays.cuda.runtime.memsetAsync(peak, 0, 4, self._stream)
        self._launch("find_peak", _pieces(source, source), peak=peak)

    def narrow(self, target: Buffer, source: Buffer, wire: Element, weight: float, peak: int = 0) -> None:
        """From float32. For float16, values are first shifted so that the peak is just below 2^16."""
        self._launch(f"to_{wire.name}", _pieces(_doubled(target), source), (weight, 1, 1), peak=peak)

    def widen(self, target: Buffer, source: Buffer, how: Reduction, weight: float, peak: int = 0) -> None:
        """As scale(), for terms that narrow() has made."""
        factors = weight, how.divisor, how.scale
        self._launch(f"from_{how.wire.name}", _pieces(target, _doubled(source)), factors, peak=peak)

    def combine(self, target: Buffer, first: Buffer, how: Reduction, offsets: Sequence[int]) -> None:
        """Reduce the terms that lie so many bytes after `first`. Only a range may list any number of them."""
        stride, listed = (offsets.step, ()) if isinstance(offsets, range) else (0, offsets)
        factors, terms = (1, how.divisor, how.scale), (len(offsets), stride, how.operation.value)
        self._launch(_COMBINE[how.element], _pieces(target, first), factors, terms, listed)

    def _launch(
        self,
        kernel: str,
        pieces: Pieces,
        factors: tuple[float, float, float] = (1, 1, 1),
        terms: tuple[int, int, int] = (1, 0, 0),
        offsets: Sequence[int] = (),
        peak: int = 0,
    ) -> None:
        for at in range(0, len(pieces[0]), _MOST_PIECES):
            targets, sources, sizes = (column[at : at + _MOST_PIECES] for column in pieces)
            *first_tiles, tiles = accumulate([-(-size // _TILE_BYTES) for size in sizes], initial=0)
            job, pack = np.zeros(1, _JOB), _COLUMNS[len(sizes)].pack_into
            raw = job.view(np.uint8).data
            for index, column in enumerate((targets, sources, sizes, first_tiles)):
                pack(raw, index * _COLUMN_BYTES, *column)
            _COLUMNS[len(offsets)].pack_into(raw, _OFFSETS_AT, *offsets)
            _TAIL.pack_into(raw, _TAIL_AT, peak, len(sizes), *terms, *factors)
            self._kernels[kernel]((tiles,), (_THREADS,), (job,))  # CuPy passes one NumPy element by value.


def _doubled(buffer: Buffer) -> Buffer:
    runs = buffer.runs()
    return Buffer([2 * address for address, _ in runs], [2 * size for _, size in runs])


def _pieces(target: Buffer, source: Buffer) -> Pieces:
    """The stretches that are contiguous on both sides, as far as the shorter one goes."""
    targets, sources = target.slice(0, source.size).runs(), source.slice(0, target.size).runs()
    if not targets:
        return (), (), ()
    if len(targets) > 1 and len(sources) > 1:
        addresses, origins, sizes = zip(*_overlaps(targets, sources), strict=True)
        return addresses, origins, sizes
    # Packing and unpacking, which every training step does for every gradient.
    packing = len(targets) == 1
    addresses, sizes = zip(*(sources if packing else targets), strict=True)
    packed = tuple(accumulate(sizes[:-1], initial=(targets if packing else sources)[0][0]))
    return (packed, addresses, sizes) if packing else (addresses, packed, sizes)


def _overlaps(targets: list[tuple[int, int]], sources: list[tuple[int, int]]) -> Iterator[tuple[int, ...]]:
    remaining = iter(sources)
    origin = available = 0
    for address, wanted in targets:
        while wanted:
            if not available:
                origin, available = next(remaining)
            size = min(wanted, available)
            yield address, origin, size
            address, wanted = address + size, wanted - size
            origin, available = origin + size, available - size
