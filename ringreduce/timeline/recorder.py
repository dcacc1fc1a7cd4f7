"""Notes when things happen. It runs inside every collective, so all formatting is left for later."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from time import monotonic_ns as now
from types import CodeType
from typing import Any

from ringreduce.coordinator import observer
from ringreduce.coordinator.request import Join, Request
from ringreduce.coordinator.signature import Signature
from ringreduce.timeline.stopwatch import Stopwatch
from ringreduce.transports.cuda.gpu import Gpu, Mark
from ringreduce.transports.group import Group

CAPACITY = 100_000  # Records that may wait to be written: about 30 MB.
_OVERDUE = 10**9

# Plain tuples, which are several times quicker to make than named ones. None of them keeps a tensor alive.
Subject = tuple[str | None, Signature, tuple[CodeType, int] | None]  # The name, and the call site.
Round = tuple[Sequence[int], int, int, int]  # The ranks, its number, when it began and when it ended.
Batch = tuple[Round, int, Subject, int, int]  # Its index in the round, first request, length, beginning.
Record = tuple[Any, ...]  # The name of a method of Encoder, and its arguments.


class _Thread(threading.local):
    """A round's end, its transfers and their ends all come in one thread."""

    round: Round | None = None
    batches = 0
    batch: Batch | None = None
    waiting_since = 0


class Recorder:
    def __init__(self, mark_cycles: bool) -> None:
        self.dropped = 0
        self._mark_cycles = mark_cycles
        self._records: deque[Record] = deque()
        self._stopwatch = Stopwatch()
        self._submitted: dict[Request, int] = {}
        self._overdue_before = 0
        self._rounds_began: dict[int, int] = {}
        self._thread = _Thread()

    def attach(self) -> None:
        observer.current, Gpu.listener = self, self._gpu_queued

    def detach(self) -> None:
        if observer.current is self:
            observer.current = Gpu.listener = None

    def submitted(self, request: Request, group: Group) -> None:
        self._submitted[request] = now()

    def wait_began(self, request: Request) -> None:
        self._thread.waiting_since = now()

    def wait_ended(self, request: Request) -> None:
        if since := self._thread.waiting_since:
            self._add(("blocked", (request.name, request.signature, request.site), since, now()))

    def round_began(self, group: Group) -> None:
        self._rounds_began[id(group)] = now()

    def round_ended(self, group: Group, number: int, matched: int) -> None:
        thread, ended = self._thread, now()
        thread.round = group.ranks, number, self._rounds_began.pop(id(group), ended), ended
        thread.batches = 0
        if self._mark_cycles:
            self._add(("round", thread.round, matched))

    def transfer_began(self, batch: Sequence[Request], group: Group) -> None:
        thread, first = self._thread, batch[0]
        if thread.round is not None:
            subject = first.name, first.signature, first.site
            thread.batch = thread.round, thread.batches, subject, len(batch), now()
            thread.batches += 1

    def finished(self, requests: Sequence[Request]) -> None:
        thread, ended = self._thread, now()
        batch, thread.batch = thread.batch, None
        for place, request in enumerate(requests):
            submitted = self._submitted.pop(request, None)
            if submitted is None:  # Before the recording began, or it stands in for a rank that has joined.
                continue
            subject = request.name, request.signature, request.site
            if request.error is not None:
                self._add(("failed", subject, submitted, ended, type(request.error).__name__))
            elif batch is not None:
                self._add(("tensor", subject, submitted, ended, batch, place))
            elif isinstance(request, Join) and thread.round is not None:
                self._add(("tensor", subject, submitted, ended, (thread.round, -1, subject, 1, ended), 0))

    def take(self, final: bool) -> Iterator[Record]:
        """What has happened until now. Only one thread may call it."""
        for _ in range(len(self._records)):
            yield self._records.popleft()
        for batch, began, ended in self._stopwatch.read(patience=0.5 if final else 0):
            yield "gpu", batch, began, ended
        # A hang or a crash would otherwise hide the very requests that matter.
        since, self._overdue_before = self._overdue_before, now() - (0 if final else _OVERDUE)
        for request, submitted in self._submitted.copy().items():
            if since <= submitted < self._overdue_before:
                yield "pending", (request.name, request.signature, request.site), submitted

    def _gpu_queued(self, start: Mark, end: Mark, ours: bool) -> None:
        batch = self._thread.batch if ours else None
        if (batch or not ours) and not self._stopwatch.add(batch, start, end):
            self.dropped += 1

    def _add(self, record: Record) -> None:
        if len(self._records) < CAPACITY:
            self._records.append(record)
        else:
            self.dropped += 1
