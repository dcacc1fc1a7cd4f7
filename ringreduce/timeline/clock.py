"""How far another host's clock is from ours."""

from __future__ import annotations

import math

_DRIFT = 1e-4  # Two quartz clocks part by less than this.


class Offset:
    """What to add to our clock to get the other one, in nanoseconds.

    Each reading of the other clock lies between two of ours, which bounds the offset from both sides.
    """

    def __init__(self) -> None:
        self.value = 0  # It moves only when it is proven wrong, so ranks that share a clock keep exactly 0.
        self._low, self._high = -math.inf, math.inf
        self._when = 0

    @property
    def error(self) -> float:
        """The most by which `value` can be wrong, as of the latest reading."""
        return max(self.value - self._low, self._high - self.value)

    def add(self, asked: int, theirs: int, answered: int) -> None:
        slack, self._when = _DRIFT * (answered - self._when), answered
        low, high = theirs - answered, theirs - asked
        self._low, self._high = max(low, self._low - slack), min(high, self._high + slack)
        if self._low > self._high:  # One of the clocks has jumped.
            self._low, self._high = low, high
        if not self._low <= self.value <= self._high:
            self.value = round((self._low + self._high) / 2)
