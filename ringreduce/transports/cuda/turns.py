"""One order of launches across process sets, by Skeen's algorithm.

Our stream runs one collective at a time, so two ranks that queued two sets' work in different orders
would wait for each other forever. Each member proposes a time for a batch, the latest proposal counts,
and a rank launches its batches by time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ringreduce._native import Element, Operation, Reduction
from ringreduce.transports.host_memory import HOST
from ringreduce.transports.protocol import Transport

_LARGEST = Reduction(Element.int64, Operation.max, 1, 1)
Members = tuple[int, ...]  # Names a process set, and breaks ties.


def largest(cpu: Transport, numbers: Sequence[int]) -> list[int]:
    """Collective. For each number, the largest that any rank has."""
    array = np.array(numbers, np.int64)
    cpu.allreduce(HOST.buffer(array), HOST.buffer(array), _LARGEST)
    return list(array.tolist())


class Turns:
    def __init__(self) -> None:
        self._clock = 0
        self._times: dict[Members, int] = {}  # A time that is only proposed can still grow, but not shrink.
        self._changed = threading.Condition()

    @contextmanager
    def take(self, members: Members, latest_of: Callable[[int], int]) -> Iterator[None]:
        """Collective, and for one batch of a set at a time."""
        with self._changed:
            self._clock += 1
            self._times[members] = proposal = self._clock
        try:
            agreed = latest_of(proposal)
            with self._changed:
                self._times[members] = agreed
                self._clock = max(self._clock, agreed)
                self._changed.notify_all()
                self._changed.wait_for(lambda: min((t, m) for m, t in self._times.items())[1] == members)
            yield
        finally:
            with self._changed:
                del self._times[members]
                self._changed.notify_all()
