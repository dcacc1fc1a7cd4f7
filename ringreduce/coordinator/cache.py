"""Gives small numbers to requests that all ranks have run."""

from __future__ import annotations

from collections import OrderedDict, deque
from itertools import compress
from operator import itemgetter

Key = str | bytes  # A request's name or, for an unnamed one, its signature.


class Cache:
    """Every rank makes the same changes in the same order, so a slot means the same on all."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.slots: OrderedDict[Key, int] = OrderedDict()  # Least recently used first.
        self.entries: list[tuple[Key, bytes]] = []
        self._free: list[int] = []

    def use(self, slot: int) -> tuple[Key, bytes]:
        entry = self.entries[slot]
        self.slots.move_to_end(entry[0])
        return entry

    def use_all(self, bits: int) -> list[tuple[Key, bytes]]:
        """The entries whose slots are the bits that are set."""
        lowest = (bits & -bits).bit_length() - 1
        if bits == 1 << lowest:
            return [self.use(lowest)]
        wanted = bin(bits >> lowest)[:1:-1].encode().replace(b"0", b"\0")
        entries = list(compress(self.entries[lowest:], wanted))
        deque(map(self.slots.move_to_end, map(itemgetter(0), entries)), maxlen=0)
        return entries

    def victim(self) -> Key | None:
        """What must be removed before anything can be added."""
        return next(iter(self.slots), None) if len(self.slots) == self._capacity else None

    def remove(self, key: Key) -> None:
        self._free.append(self.slots.pop(key))

    def add(self, key: Key, signature: bytes) -> None:
        if self._free:
            self.slots[key] = slot = self._free.pop()
            self.entries[slot] = key, signature
        elif len(self.entries) < self._capacity:
            self.slots[key] = len(self.entries)
            self.entries.append((key, signature))
