"""Allocations, and which addresses the device may touch."""

import math
import weakref

import numpy as np

from cupy.cuda.interprocess import Region

free_bytes = math.inf  # The largest allocation that succeeds.
pooled_bytes = most_pooled_bytes = 0
_ends = {}  # By start.
_exportable = {}
_opened = []


def check(address, size):
    assert type(address) is type(size) is int and size > 0
    inside = any(start <= address <= end - size for start, end in reversed(_ends.copy().items()))
    assert inside, f"{size} bytes at {address:#x} are in no allocation"


def _register(raw):
    _ends[raw.ctypes.data] = raw.ctypes.data + raw.size
    return raw.ctypes.data


def _aligned(size):
    raw = np.empty(size + 256, "uint8")
    return raw[-raw.ctypes.data % 256 :][:size]


class Pooled:
    """As in CuPy's pool, the stream that it was made on may use its memory again as soon as it is freed."""

    def __init__(self, size, stream):
        global pooled_bytes, most_pooled_bytes
        if size > free_bytes:
            raise MemoryError(f"Out of memory allocating {size:,} bytes")
        self.bytes = _aligned(size)
        self.bytes.fill(0x55)
        pooled_bytes += size
        most_pooled_bytes = max(most_pooled_bytes, pooled_bytes)
        weakref.finalize(self, _release, _register(self.bytes), self.bytes, stream).atexit = False


def _release(start, raw, stream):
    global pooled_bytes
    pooled_bytes -= raw.size
    _ends.pop(start, None)
    stream.queue(lambda: raw.fill(0x55))


class PinnedMemory:
    def __init__(self, size, flags=0):
        self._bytes = _aligned(size)
        self.ptr = _register(self._bytes)


class Memory:
    def __init__(self, size):
        if size > free_bytes:
            raise RuntimeError("cudaErrorMemoryAllocation: out of memory")
        region = Region(size)
        self.ptr = _register(region.bytes)
        _exportable[self.ptr] = region


def export(address):
    """Only the start of what cudaMalloc returned has a handle."""
    return _exportable[address].handle


def open_exported(handle, flags=1):
    _opened.append(Region(handle=handle))
    return _register(_opened[-1].bytes)
