"""Keeps several blocks of a transfer on the wire at once.

A segment is one message. A block is what goes round the ring together: one segment per member. A
task is a generator that moves one block, and yields the MPI requests that it must wait for.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING

from ringreduce._native import Buffer, copy
from ringreduce.dtypes import LARGEST_ELEMENT
from ringreduce.transports.host_memory import Scratch
from ringreduce.transports.wire import FIRST_TRACK_TAG, Wire

if TYPE_CHECKING:
    from mpi4py.MPI import Request

Task = Generator[list["Request"], None, None]

# Enough in flight to hide MPI's handshake for each message on a link with a millisecond of delay.
_TRACKS = 8


class Track:
    """What one task needs to itself: a tag, and room for a segment in each direction."""

    def __init__(self, wire: Wire, tag: int, segment_bytes: int) -> None:
        self._wire = wire
        self._tag = tag
        self.outbound = Scratch(segment_bytes)
        self.inbound = Scratch(segment_bytes)

    def exchange(self, outgoing: Buffer, to: int, incoming: Buffer, origin: int) -> Task:
        """Send one segment and receive another. Either may be empty, or scattered."""
        landing = incoming if incoming.contiguous else self.inbound.first(incoming.size)
        requests = [self._wire.receive(landing, origin, self._tag)] if incoming.size else []
        if not outgoing.contiguous:
            copy(self.outbound.buffer, outgoing)
            outgoing = self.outbound.first(outgoing.size)
        if outgoing.size:
            requests.append(self._wire.send(outgoing, to, self._tag))
        if requests:
            yield requests
        if landing is not incoming:
            copy(incoming, landing)


class Pipeline:
    def __init__(self, wire: Wire, segment_bytes: int) -> None:
        self.wire = wire
        self.segment_bytes = segment_bytes // LARGEST_ELEMENT * LARGEST_ELEMENT
        self._tracks = [Track(wire, FIRST_TRACK_TAG + i, self.segment_bytes) for i in range(_TRACKS)]

    def run_one(self, start: Callable[[Track], Task]) -> None:
        for requests in start(self._tracks[0]):
            self.wire.wait(requests)

    def run(self, starts: Iterable[Callable[[Track], Task]]) -> None:
        for _ in self.stream(starts):
            pass

    def stream(self, starts: Iterable[Callable[[Track], Task]]) -> Iterator[None]:
        """Yield once for each task, in order, when it has finished.

        How taking from `starts` and yielding interleave does not depend on timing, so both may
        make collective calls of their own.
        """
        waiting: dict[Task, list[Request]] = {}
        started: deque[Task] = deque()
        for index, start in enumerate(starts):
            started.append(start(self._tracks[index % _TRACKS]))
            self._resume(started[-1], waiting)
            if len(started) == _TRACKS:
                self._finish(started.popleft(), waiting)
                yield
        for task in started:
            self._finish(task, waiting)
            yield

    def _finish(self, task: Task, waiting: dict[Task, list[Request]]) -> None:
        while task in waiting:
            # A completed request has become null, which is false.
            active = [
                (each, request) for each, requests in waiting.items() for request in requests if request
            ]
            completed = self.wire.wait_some([request for _, request in active])
            for each in dict.fromkeys(active[index][0] for index in completed):
                if not any(waiting[each]):
                    self._resume(each, waiting)

    @staticmethod
    def _resume(task: Task, waiting: dict[Task, list[Request]]) -> None:
        if requests := next(task, None):
            waiting[task] = requests
        else:
            waiting.pop(task, None)
