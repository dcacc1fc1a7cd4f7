"""Decides which requests every rank has made. A pure state machine: no MPI, threads or clocks.

In each round every rank calls `vote`, the votes are merged, and every rank calls `apply` with the
verdict. All ranks then get the same matches in the same order. Requests are added between rounds.
"""

from __future__ import annotations

from collections import deque
from itertools import islice
from typing import Any, Generic, TypeVar

from ringreduce.coordinator.cache import Cache, Key
from ringreduce.coordinator.vote import CONFLICT, Token, Vote, merge_claims

T = TypeVar("T")

# The signature, or CONFLICT; and this rank's request, which a rank that has joined may lack.
Match = tuple[bytes, T | None]

# Unnamed requests are voted again in every round until they match. Voting only about as many as
# have been matching keeps a rank that is far ahead from doing quadratic work.
_LEAST_WINDOW = 64


class Negotiation(Generic[T]):
    def __init__(self, rank: int, size: int, cache_capacity: int) -> None:
        self._own_bit = 1 << rank
        self._everyone = (1 << size) - 1
        self._cache = Cache(cache_capacity)

        self._named: dict[str, tuple[bytes, T]] = {}
        self._cached = 0  # The slots of those that are in the cache.
        self._undescribed: list[str] = []  # Those that are not, until the next vote.
        self._unnamed: deque[tuple[bytes, T]] = deque()
        self._window = _LEAST_WINDOW
        self._joining = False

        # The same on every rank. A name is never both claimed and in the cache.
        self._claims: dict[str, tuple[bytes, int]] = {}
        self.joined = 0  # As of the latest verdict, one bit per rank.
        self._latest_joiner = 0
        self.last_to_join: int | None = None  # Set by the verdict that ends a join.

    def add(self, name: str | None, signature: bytes, request: T) -> None:
        if name is None:
            self._unnamed.append((signature, request))
            return
        self._named[name] = signature, request
        slot = self._cache.slots.get(name)
        if slot is None or self._cache.entries[slot][1] != signature or self._joining:
            self._undescribed.append(name)
        else:
            self._cached |= 1 << slot

    def join(self) -> None:
        """Agree to whatever the other ranks ask for, until all have joined."""
        self._joining = True
        # Bits can no longer tell this rank's own requests from its consent.
        self._undescribed += [name for name in self._named if self._has_cached(name)]
        self._cached = 0

    def vote(self) -> Vote:
        described = {}
        cached = -1 if self._joining else self._cached
        if self._undescribed:
            for name in self._undescribed:
                described[name] = self._named[name][0], self._own_bit
                if name in self._cache.slots:
                    cached &= ~(1 << self._cache.slots[name])
            self._undescribed = []
        slots = self._cache.slots
        unnamed: list[Token] = []
        for signature, _ in islice(self._unnamed, self._window):
            unnamed.append(slots.get(signature, signature))
        if self._joining:
            return cached, described, unnamed, len(unnamed) == len(self._unnamed), self._own_bit
        return cached, described, unnamed, False, 0

    def apply(self, verdict: Vote) -> list[Match[T]]:
        """Named matches come first, so that a barrier follows all that was submitted before it."""
        cached, described, unnamed, endless, joined = verdict
        newly_joined = joined & ~(self.joined if self.last_to_join is None else 0)
        self.joined = joined
        self.last_to_join = None
        matches: list[Match[T]] = []
        learned: list[tuple[Key, bytes]] = []

        if cached > 0:  # It is negative when everyone consents and nobody asks.
            self._match_cached(cached, matches)
        if described or newly_joined:
            self._match_described(described, bool(newly_joined), matches, learned)
        for token in unnamed:
            if isinstance(token, int):
                token = self._cache.use(token)[1]
            elif token != CONFLICT:
                learned.append((token, token))
            matches.append((token, self._unnamed.popleft()[1] if self._unnamed else None))
        self._window = 4 * len(unnamed) + _LEAST_WINDOW

        for key, signature in learned:  # Last, because it changes what the verdict's slots mean.
            self._learn(key, signature)
        if newly_joined:
            self._latest_joiner = newly_joined.bit_length() - 1
        if endless:
            self._joining = False
            self.last_to_join = self._latest_joiner
        return matches

    def _match_cached(self, slots: int, matches: list[Match[T]]) -> None:
        self._cached &= ~slots
        take: Any = self._named.pop
        for name, signature in self._cache.use_all(slots):
            matches.append(take(name, None) or (signature, None))

    def _match_described(
        self,
        described: dict[str, tuple[bytes, int]],
        recheck_all: bool,
        matches: list[Match[T]],
        learned: list[tuple[Key, bytes]],
    ) -> None:
        for name in sorted(described):
            if name in self._cache.slots:
                self._forget(name)
            self._claims[name] = merge_claims(self._claims.get(name, described[name]), described[name])
        for name in sorted(self._claims if recheck_all else described):
            signature, voters = self._claims[name]
            if voters | self.joined == self._everyone:
                del self._claims[name]
                matches.append((signature, self._take(name)))
                if signature != CONFLICT:
                    learned.append((name, signature))

    def _take(self, name: str) -> T | None:
        return self._named.pop(name)[1] if name in self._named else None

    def _has_cached(self, key: Key) -> bool:
        return key in self._cache.slots and bool(self._cached >> self._cache.slots[key] & 1)

    def _forget(self, key: Key) -> None:
        if self._has_cached(key):
            assert isinstance(key, str)
            self._cached ^= 1 << self._cache.slots[key]
            self._undescribed.append(key)
        self._cache.remove(key)

    def _learn(self, key: Key, signature: bytes) -> None:
        if key not in self._cache.slots:
            if (victim := self._cache.victim()) is not None:
                self._forget(victim)
            self._cache.add(key, signature)
