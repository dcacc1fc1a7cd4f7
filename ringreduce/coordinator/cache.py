"""Gives small numbers to requests that all ranks have run."""

from __future__ import annotations

from collections import OrderedDict

Key = str | bytes  # A request's name or, for an unnamed one, its signature.


class Cache:
    """Every rank makes the same changes in the same order, so a slot means the same on all."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.slots: OrderedDict[Key, int] = OrderedDict()  # Least recently used first.
        self.entries: list[tuple[Key, bytes]] = []
        self._free: list[int] = []

    def find(self, key: Key, signature: bytes) -> int | None:
        slot = self.slots.get(key)
        return slot if slot is not None and self.entries[slot][1] == signature else None

    def use(self, slot: int) -> tuple[Key, bytes]:
        entry = self.entries[slot]
        self.slots.move_to_end(entry[0])
        return entry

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
