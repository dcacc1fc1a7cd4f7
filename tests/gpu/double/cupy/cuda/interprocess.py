"""What CUDA's IPC handles refer to."""

import mmap
import os
import struct
import time

import numpy as np

allowed = True  # Whether handles can be opened.
_HANDLE = struct.Struct("qq48x")


class Region:
    """New memory of this size, or the memory of another process."""

    def __init__(self, size=0, handle=None):
        if handle is None:
            descriptor = os.memfd_create("double")
            os.ftruncate(descriptor, size)
            self.handle = _HANDLE.pack(os.getpid(), descriptor)
        else:
            assert type(handle) is bytes
            owner, theirs = _HANDLE.unpack(handle)
            if owner == os.getpid() or not allowed:
                raise RuntimeError("cudaErrorDeviceUninitialized: invalid device context")
            descriptor = os.open(f"/proc/{owner}/fd/{theirs}", os.O_RDWR)
        self.bytes = np.frombuffer(mmap.mmap(descriptor, 0), "uint8")


class Counters:
    """An event's records, and how many its stream has reached. Both methods return work for a stream."""

    def __init__(self, handle=None):
        self.region = Region(16, handle)
        self._counts = self.region.bytes.view("int64")

    def record(self):
        self._counts[0] = number = self._counts[0] + 1
        return lambda: self._counts.__setitem__(1, number)

    def wait(self):
        latest = self._counts[0]

        def work():
            while self._counts[1] < latest:
                time.sleep(0.0001)

        return work
