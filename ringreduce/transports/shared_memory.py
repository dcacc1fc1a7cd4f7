"""The transport among the ranks of one host. csrc/shared_group.h has its algorithms."""

from __future__ import annotations

import mmap
import os

from ringreduce import memfd
from ringreduce._native import Buffer, SharedGroup, address_of
from ringreduce.transports.host_memory import HOST
from ringreduce.transports.protocol import EMPTY

_CACHE_LINE = 64


class Segment:
    """A file without a name, private to the user, that is gone when the last rank unmaps it.

    It takes no room in /dev/shm. Its maker keeps it open until the other ranks have attached.
    """

    def __init__(self, ranks: int, slot_bytes: int) -> None:
        self.ranks = ranks
        self.slot_bytes = max(slot_bytes // _CACHE_LINE, ranks) * _CACHE_LINE
        self.size = SharedGroup.bytes_needed(ranks, self.slot_bytes)
        self._descriptor: int | None = None

    def create(self) -> str:
        """Return the path through which the ranks attach."""
        self._descriptor = memfd.create("ringreduce")
        os.fchmod(self._descriptor, 0o600)
        os.posix_fallocate(self._descriptor, 0, self.size)  # An error now, not SIGBUS later.
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def attach(self, path: str, rank: int) -> SharedMemory:
        with open(path, "r+b", buffering=0) as file:
            mapping = mmap.mmap(file.fileno(), self.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        return SharedMemory(mapping, rank, self.ranks, self.slot_bytes)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


class SharedMemory(SharedGroup):
    memory = HOST

    def __init__(self, mapping: mmap.mmap, rank: int, size: int, slot_bytes: int) -> None:
        super().__init__(address_of(mapping), rank, size, slot_bytes)
        self._mapping = mapping
        self.rank = rank
        self.size = size

    @classmethod
    def alone(cls) -> SharedMemory:
        segment = Segment(1, 4096)
        return cls(mmap.mmap(-1, segment.size), 0, 1, segment.slot_bytes)

    def broadcast(self, data: Buffer, root: int) -> None:
        parts = [data if rank == root else EMPTY for rank in range(self.size)]
        self.allgather(parts[self.rank], parts)
