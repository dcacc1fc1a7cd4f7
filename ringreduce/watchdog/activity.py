"""What this rank is doing, as seen from the watchdog's thread. The other threads do no work for it."""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ringreduce.coordinator.coordinator import Coordinator, submitters
from ringreduce.coordinator.request import Join, Request
from ringreduce.errors import name_ranks
from ringreduce.watchdog import stacks
from ringreduce.watchdog.plan import Message, Wait

_MOST_WAITS = 8
_POLLING_SECONDS = 10.0  # A request counts as awaited for this long after a poll() that found it unfinished.


class Awaited(NamedTuple):
    coordinator: Coordinator
    request: Request
    # The rank can get on with other work meanwhile. As long as it does, nothing has stalled.
    in_background: bool


class Activity:
    def __init__(self, size: int) -> None:
        self.coordinators: Sequence[Coordinator] = ()
        self.generation = 0  # How often this rank has called shutdown().
        self.starting: Request | None = None  # Stands for an init() after shutdown().
        self.script_ended = False  # Only other threads and exit handlers are left.
        self._size = size
        self._stranded: list[Wait] = []  # These two are kept from before shutdown().
        self._departed: set[int] = set()
        self._ages: WeakKeyDictionary[Request, float] = WeakKeyDictionary()  # Weak: requests hold tensors.
        self._progress = 0
        self._waits: list[Wait] = []
        self._stuck = False
        self._episode = 0  # Goes up whenever the two above change.

    def enter(self, coordinators: Sequence[Coordinator]) -> None:
        self.coordinators, self._stranded, self._departed = coordinators, [], set()

    def leave(self) -> None:
        self._stranded, self._departed = self._cut_short(), self.departed()
        self.coordinators = ()
        self.generation += 1

    def look(self, elapsed: float) -> Message | None:
        """A notice for the judge, if the waits that have lasted since the last look are not the same."""
        progress = sum(each.rounds.fruitful for each in self.coordinators)
        moved, self._progress = progress != self._progress, progress
        earlier, self._ages = self._ages, WeakKeyDictionary()
        lasting: dict[Request, Coordinator] = {}
        for coordinator, request, in_background in self._awaited():
            if request in earlier and not (moved and in_background):
                self._ages[request], lasting[request] = earlier[request] + elapsed, coordinator
            else:
                self._ages.setdefault(request, 0.0)
        oldest = sorted(lasting, key=lambda request: -self._ages[request])[:_MOST_WAITS]
        waits = [self._describe(lasting[request], request) for request in oldest] + self._start_wait()
        stuck = not moved and self._blocked_in(oldest)
        if (waits, stuck) == (self._waits, self._stuck):  # A new wait is first seen to be absent.
            return None
        self._waits, self._stuck = waits, stuck
        self._episode += 1
        age = self._ages[oldest[0]] if oldest else 0.0
        return {"kind": "waits", "waits": waits, "age": age, "stuck": stuck, "episode": self._episode}

    def answer(self, question: Message) -> Message:
        """Which of the operations in `question` this rank has asked for, and what it is doing."""
        groups = {}
        for coordinator in list(self.coordinators):
            group, rounds = self._group(coordinator), coordinator.rounds
            keys = _keys(coordinator).values()
            groups[group] = {
                "matched": rounds.fruitful,
                "transferring": rounds.transferring,
                "joined": "join" in keys,
                "has": list(set(question["keys"].get(group, ())).intersection(keys)),
            }
        for wait in self._start_wait():
            groups[wait.group] = {"matched": 0, "transferring": False, "joined": False, "has": [wait.key]}
        waits = {request: coordinator for coordinator, request, _ in self._awaited()}
        doing = [self._describe(waits[request], request) for request in list(waits)[:_MOST_WAITS]]
        unchanged = self._blocked_in(self._ages)
        return {
            "kind": "answer",
            "question": question["question"],
            "groups": groups,
            "waits": doing + self._start_wait(),
            "stranded": self._cut_short() or self._stranded,
            "script_ended": self.script_ended,
            "stuck_episode": self._episode if self._stuck and unchanged else None,
            "stack": stacks.of_threads(_threads_that_count()) if question["stacks"] else [],
        }

    def glimpse(self, question: Message) -> Message:
        """Only the stacks. answer() reads files, and among busy threads each read costs a turn at the GIL."""
        stack = stacks.of_threads(_essential_threads() | submitters.copy().keys(), with_source=False)
        return {"kind": "glimpse", "question": question["question"], "stack": stack}

    def departed(self) -> set[int]:
        """The ranks whose leaving has made an operation fail."""
        return self._departed | {each.stranded[0] for each in list(self.coordinators) if each.stranded}

    def _cut_short(self) -> list[Wait]:
        stranded = [(each, each.stranded) for each in list(self.coordinators)]
        return [Wait(*lost[1], _ranges(each), self._group(each), "") for each, lost in stranded if lost]

    def _awaited(self) -> Iterator[Awaited]:
        essential, recently = _essential_threads(), time.monotonic() - _POLLING_SECONDS
        for coordinator in list(self.coordinators):
            for ident, request in coordinator.blocked().items():
                yield Awaited(coordinator, request, ident not in essential or isinstance(request, Join))
            for request in coordinator.unfinished():
                if request.callbacks or request.polled_at > recently:
                    yield Awaited(coordinator, request, True)

    def _blocked_in(self, requests: Container[Request]) -> bool:
        """Whether nothing can happen on this rank until one of them is done."""
        awaited = [each.request for each in self._awaited()]
        if not awaited or not all(request in requests for request in awaited):
            return False
        blocked = {ident for each in list(self.coordinators) for ident in each.blocked()}
        return bool(blocked) and _threads_that_count() <= blocked

    def _describe(self, coordinator: Coordinator, request: Request) -> Wait:
        key = _keys(coordinator).get(request, "")
        return Wait(request.label, request.call_site, _ranges(coordinator), self._group(coordinator), key)

    def _start_wait(self) -> list[Wait]:
        if (request := self.starting) is None:
            return []
        return [Wait("init()", request.call_site, [(0, self._size)], f"{self.generation} init", "init")]

    def _group(self, coordinator: Coordinator) -> str:
        kind = "pair" if coordinator.is_pair else "set"
        return f"{self.generation} {kind} {_name(tuple(coordinator.group.ranks))}"


_name = functools.lru_cache(maxsize=256)(name_ranks)


def _ranges(coordinator: Coordinator) -> list[tuple[int, int]]:
    ranks = set(coordinator.group.ranks)
    starts = sorted(rank for rank in ranks if rank - 1 not in ranks)
    stops = sorted(rank + 1 for rank in ranks if rank + 1 not in ranks)
    return list(zip(starts, stops, strict=True))


def _keys(coordinator: Coordinator) -> dict[Request, str]:
    """Requests that would match have the same key."""
    keys: dict[Request, str] = {}
    unnamed = 0
    for request in coordinator.unfinished():
        if isinstance(request, Join):
            keys[request] = "join"
        elif request.name is not None:
            keys[request] = f"named {request.name}"
        else:
            keys[request] = f"unnamed {unnamed}"
            unnamed += 1
    return keys


def _essential_threads() -> set[int]:
    return {
        each.ident for each in threading.enumerate() if each.ident and not each.daemon and each.is_alive()
    }


def _threads_that_count() -> set[int]:
    """Those from which a request may yet come. A framework's own threads have no frame while they idle."""
    running = sys._current_frames().keys()
    known = submitters.copy().items()
    alive = {ident for ident, task in known if ident in running or os.path.exists(f"/proc/self/task/{task}")}
    return _essential_threads() | alive
