"""One host's commits, in memory that ringrun's agent owns and its ranks write.

The memory is anonymous: it is not limited by /dev/shm, and goes with its last process even after SIGKILL.
A slot's header is wiped before its body is written and set after, so a writer may die at any moment.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
from collections.abc import Callable, Iterator, Sequence

from ringreduce import memfd
from ringreduce.elastic.layout import HEADER_BYTES, Damaged, Header

VARIABLE = "RINGRUN_VAULT"
REGROUP_STATUS = 75  # How ranks exit when ringrun has asked them to stop at a commit.

_SLOTS = 3  # The newest, the next, and one that takes memory only while an older one goes to disk.


class _Slot:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapped = memoryview(b"")  # Kept, because page faults cost more than the copy.

    def header(self) -> Header | None:
        try:
            return Header.unpack(os.pread(self.descriptor, HEADER_BYTES, 0))
        except Damaged:
            return None

    def body(self, length: int) -> memoryview:
        if len(self._mapped) < (size := HEADER_BYTES + length):
            size += size // 64  # Room for values that grow a little.
            os.posix_fallocate(self.descriptor, 0, size)  # A lack of memory is an error here, not SIGBUS.
            self._mapped = memoryview(mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE))
        return self._mapped[HEADER_BYTES : HEADER_BYTES + length]

    @contextlib.contextmanager
    def locked(self, how: int) -> Iterator[None]:
        fcntl.flock(self.descriptor, how)
        try:
            yield
        finally:
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)

    def in_use(self) -> bool:
        try:
            with self.locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
                return False
        except BlockingIOError:
            return True


class Vault:
    """An object serves one thread at a time. Processes exclude each other with locks."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self._descriptors = descriptors
        self._flag, *slots = descriptors
        self._slots = list(map(_Slot, slots))

    def __del__(self) -> None:
        for descriptor in self._descriptors if os else ():
            os.close(descriptor)

    @classmethod
    def create(cls) -> Vault:
        return cls([memfd.create("ringreduce-commit") for _ in range(1 + _SLOTS)])

    @classmethod
    def open(cls, address: str) -> Vault:
        return cls([os.open(path, os.O_RDWR) for path in address.split(":")])

    @property
    def address(self) -> str:
        """Linux lets only this user's processes open it."""
        return ":".join(f"/proc/{os.getpid()}/fd/{descriptor}" for descriptor in self._descriptors)

    @property
    def regroup(self) -> bool:
        """Whether ringrun wants the ranks to stop at their next commit."""
        return os.pread(self._flag, 1, 0) == b"\1"

    @regroup.setter
    def regroup(self, wanted: bool) -> None:
        os.pwrite(self._flag, bytes([wanted]), 0)

    def _newest(self) -> tuple[Header, _Slot] | tuple[None, None]:
        sealed = [(header, slot) for slot in self._slots if (header := slot.header())]
        return max(sealed, key=lambda pair: pair[0].number) if sealed else (None, None)

    def newest(self) -> Header | None:
        return self._newest()[0]

    def store(self, header: Header, write: Callable[[memoryview], object]) -> None:
        """Add the commit whose body `write` fills in. If that raises, the newest one stays the newest."""
        _, newest = self._newest()
        others = [slot for slot in self._slots if slot is not newest]
        slot = next((slot for slot in others if not slot.in_use()), others[0])
        with slot.locked(fcntl.LOCK_EX):
            os.pwrite(slot.descriptor, bytes(HEADER_BYTES), 0)
            write(slot.body(header.length))
            os.pwrite(slot.descriptor, header.pack(), 0)

    def store_copy(self, header: Header, body: memoryview) -> None:
        self.store(header, lambda target: target.__setitem__(slice(None), body))

    @contextlib.contextmanager
    def reading(self) -> Iterator[tuple[Header, memoryview]]:
        """The newest commit, which must exist. It is not overwritten meanwhile."""
        while True:
            header, slot = self._newest()
            assert header and slot
            with slot.locked(fcntl.LOCK_SH):
                if slot.header() == header:
                    yield header, slot.body(header.length)
                    return
