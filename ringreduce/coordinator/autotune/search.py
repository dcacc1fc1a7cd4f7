"""Which candidate to measure next, and which has won. It has no clock and knows no ranks.

A sample is one candidate's time for one kind of work. A lap is a sample of every candidate. Only
times from one lap are compared with each other, and every other lap runs backwards, so drift cancels.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from statistics import median
from typing import NamedTuple

DEFAULT = 0  # The candidate that stays unless another is clearly better.
_LEAST_LAPS = 4
_LEAST_GAIN = 0.03
# Two standard errors of a median, given the median deviation of one normally distributed value.
_DOUBT = 2 * 1.253 * 1.483


class Verdict(NamedTuple):
    winner: int
    gain: float  # The part of the default's time that it saves.


class Search:
    def __init__(self, candidates: int, warmup: int, samples: int) -> None:
        """Each kind of work gets `warmup` samples that do not count, and about `samples` that do."""
        self._candidates, self._warmup = candidates, warmup
        laps = samples // candidates
        self.needed = warmup + candidates * max(laps + laps % 2, _LEAST_LAPS)
        self._seconds: dict[Hashable, list[float]] = defaultdict(list)
        self._uses: Counter[Hashable] = Counter()

    def taken(self, kind: Hashable) -> int:
        return len(self._seconds[kind])

    def is_complete(self, kind: Hashable) -> bool:
        return self.taken(kind) >= self.needed

    def is_warming_up(self, kind: Hashable) -> bool:
        return self.taken(kind) < self._warmup

    def turn(self, kind: Hashable) -> int:
        """The candidate that the next sample is of."""
        if self.is_warming_up(kind) or self.is_complete(kind):
            return DEFAULT
        lap, place = divmod(self.taken(kind) - self._warmup, self._candidates)
        return self._candidates - 1 - place if lap % 2 else place

    def add(self, kind: Hashable, seconds: float) -> None:
        """A sample of the candidate whose turn it was."""
        self._seconds[kind].append(max(seconds, 1e-9))
        self.count(kind)

    def count(self, kind: Hashable) -> None:
        """A sample's worth of work has been done, measured or not."""
        self._uses[kind] += 1

    def typical(self, kind: Hashable) -> float:
        return median(self._seconds[kind] or [0.0])

    def weight(self, kind: Hashable) -> float:
        """In proportion to the time that the job spends on it."""
        return self._uses[kind] * self.typical(kind)

    def verdict(self) -> Verdict:
        laps = {kind: each for kind in self._seconds if len(each := self._laps(kind)) >= _LEAST_LAPS}
        total = sum(map(self.weight, self._seconds))  # Work that has too few laps is taken to gain nothing.
        best = Verdict(DEFAULT, 0.0)
        for candidate in range(1, self._candidates):
            gain = doubt = 0.0
            for kind, times in laps.items():
                gains = [1 - lap[candidate] / lap[DEFAULT] for lap in times]
                middle, share = median(gains), self.weight(kind) / total
                gain += share * middle
                doubt += share * _DOUBT * median(abs(each - middle) for each in gains) / math.sqrt(len(gains))
            if gain - doubt > _LEAST_GAIN and gain > best.gain:
                best = Verdict(candidate, gain)
        return best

    def _laps(self, kind: Hashable) -> list[list[float]]:
        """As many backwards as forwards, each in the order of the candidates."""
        seconds, size = self._seconds[kind][self._warmup :], self._candidates
        pairs = [seconds[at : at + 2 * size] for at in range(0, len(seconds) - 2 * size + 1, 2 * size)]
        return [lap for pair in pairs for lap in (pair[:size], pair[size:][::-1])]
