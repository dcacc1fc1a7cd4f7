"""Writes one rank's records as events of the Trace Event format, which Perfetto reads.

Each event is a line that starts with a comma, so that the pieces of all ranks can be joined in any order.
Times are whole microseconds, because fractions would be rounded, and nested slices would then overlap.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ringreduce.coordinator.request import Request
from ringreduce.coordinator.signature import FREE
from ringreduce.errors import name_ranks
from ringreduce.timeline.clock import Offset
from ringreduce.timeline.recorder import Batch, Record, Round, Subject
from ringreduce.transports.cuda.gpu import Gpu

_RECORDS_PER_PIECE = 500  # About 300 kB, and a few milliseconds with the GIL.
_MOST_REMEMBERED = 16384
_TRACKS = ("blocked", "GPU blocked", "GPU", "rounds", "pending", "tensors")  # From the top.


class _Lanes:
    """Tracks of one kind, as many as it takes for no two slices on one to overlap."""

    def __init__(self) -> None:
        self.places: list[str] = []  # The fields that put an event on each.
        self._ends: list[int] = []
        self._latest = 0

    def find(self, began: int, ended: int) -> int:
        """Slices that overlap come in runs, so the search goes on from the previous one's lane."""
        ends = self._ends
        lane = self._latest + 1 if ends and began < ends[0] else 0
        while lane < len(ends) and began < ends[lane]:
            lane += 1
        ends[lane : lane + 1] = [ended]
        self._latest = lane
        return lane


class Encoder:
    def __init__(self, rank: int, size: int, hostname: str) -> None:
        self.offset = Offset()
        self._size = size
        self._process = rank + 1  # Perfetto takes 0 for the idle task.
        self._threads = itertools.count(self._process + size, size)  # Distinct across the job.
        self._lanes = {kind: _Lanes() for kind in _TRACKS}
        self._descriptions: dict[object, tuple[str, str, Subject]] = {}
        self._sets: dict[int, tuple[str, Sequence[int]]] = {}
        self._shift = 0
        self._events: list[str] = []
        self._note("process_name", name=f"rank {rank} on {hostname}")
        self._note("process_sort_index", sort_index=rank)
        self._state: dict[str, object] = {"rank": rank, "size": size, "host": hostname}

    def pieces(self, records: Iterable[Record], dropped: int) -> Iterator[bytes]:
        self._shift = self.offset.value
        error = round(self.offset.error / 1000) if self._shift else 0
        state = {**self._state, "clock_offset_us": self._shift // 1000, "dropped": dropped}
        if state != self._state:
            self._state = state
            self._note("ringreduce", **state, clock_error_us=error)
        records = iter(records)
        while True:
            for kind, *arguments in itertools.islice(records, _RECORDS_PER_PIECE):
                getattr(self, kind)(*arguments)
            if not self._events:
                return
            events, self._events = self._events, []
            yield "".join(events).encode()

    def tensor(self, subject: Subject, submitted: int, ended: int, batch: Batch, place: int) -> None:
        (ranks, number, voted, agreed), index, _, fused, started = batch
        shift = self._shift
        first, voted = (submitted + shift) // 1000, (max(voted, submitted) + shift) // 1000
        agreed, started, last = (agreed + shift) // 1000, (started + shift) // 1000, (ended + shift) // 1000
        name, details, _ = self._describe(subject)
        where = self._place("tensors", first, last)
        events = self._events
        events.append(
            f',{{"name":{name},"cat":"tensor",{where},"ts":{first},"dur":{last - first},"args":{{{details},'
            f'"id":"{self._set(ranks)}/{number}.{index}.{place}","fused":{fused},'
            f'"transfer_us":{last - started}}}}}\n'
        )
        for phase, since, until in (
            ("waiting", first, voted),
            ("negotiation", voted, agreed),
            ("fusion", agreed, started),
            ("transfer", started, last),
        ):
            if until > since:
                events.append(f',{{"name":"{phase}",{where},"ts":{since},"dur":{until - since}}}\n')

    def failed(self, subject: Subject, submitted: int, ended: int, error: str) -> None:
        name, details, _ = self._describe(subject)
        self._slice("tensors", "failed", name, submitted, ended, f'{details},"error":{json.dumps(error)}')

    def pending(self, subject: Subject, submitted: int) -> None:
        name, details, _ = self._describe(subject)
        self._slice("pending", "pending", name, submitted, submitted, details)

    def blocked(self, subject: Subject, began: int, ended: int) -> None:
        self._slice("blocked", "blocked", self._describe(subject)[0], began, ended)

    def round(self, round: Round, matched: int) -> None:
        ranks, number, began, ended = round
        details = f'"id":"{self._set(ranks)}/{number}","matched":{matched}'
        self._slice("rounds", "round", '"round"', began, ended, details)

    def gpu(self, batch: Batch | None, began: int, ended: int) -> None:
        device = f'"device":"cuda:{Gpu.own and Gpu.own.device}"'
        if batch is None:
            self._slice("GPU blocked", "gpu_blocked", '"stream waits"', began, ended, device)
            return
        (ranks, number, _, _), index, subject, fused, _ = batch
        details = f'{device},"id":"{self._set(ranks)}/{number}.{index}","fused":{fused}'
        self._slice("GPU", "gpu", self._describe(subject)[0], began, ended, details)

    def _slice(self, track: str, category: str, name: str, began: int, ended: int, details: str = "") -> None:
        first, last = (began + self._shift) // 1000, (ended + self._shift) // 1000
        self._events.append(
            f',{{"name":{name},"cat":"{category}",{self._place(track, first, last)},'
            f'"ts":{first},"dur":{last - first},"args":{{{details}}}}}\n'
        )

    def _place(self, track: str, first: int, last: int) -> str:
        lanes = self._lanes[track]
        lane = lanes.find(first, last)
        if lane == len(lanes.places):
            thread = next(self._threads)
            lanes.places.append(f'"ph":"X","pid":{self._process},"tid":{thread}')
            self._note("thread_name", thread, name=f"{track} {lane + 1}" if lane else track)
            self._note("thread_sort_index", thread, sort_index=_TRACKS.index(track) * 10**6 + lane)
        return lanes.places[lane]

    def _note(self, kind: str, thread: int | None = None, /, **fields: Any) -> None:
        event = {"name": kind, "ph": "M", "pid": self._process, "tid": thread or self._process}
        self._events.append(f",{json.dumps({**event, 'args': fields})}\n")

    # The two caches go by identity, which is quick, and keep the objects, so that an identity stays theirs.

    def _describe(self, subject: Subject) -> tuple[str, str, Subject]:
        """The slice's name and its arguments, as JSON."""
        name, signature, site = subject
        key = name, signature.encoded, site and (id(site[0]), site[1])
        if (found := self._descriptions.get(key)) is None:
            if len(self._descriptions) == _MOST_REMEMBERED:
                self._descriptions.clear()
            request = Request()
            request.site = site
            details: dict[str, object] = {"from": request.call_site, "tensors": len(signature.tensors)}
            if not any(FREE in tensor.shape for tensor in signature.tensors):
                details["bytes"] = signature.size
            details["type"] = ", ".join(f"{dtype} on {device}" for dtype, device in signature.kinds)
            title = signature.collective + ("" if name is None else f" {name}")
            found = self._descriptions[key] = json.dumps(title), json.dumps(details)[1:-1], subject
        return found

    def _set(self, ranks: Sequence[int]) -> str:
        if id(ranks) not in self._sets:
            if len(self._sets) == _MOST_REMEMBERED:
                self._sets.clear()
            self._sets[id(ranks)] = "all" if len(ranks) == self._size else name_ranks(ranks), ranks
        return self._sets[id(ranks)][0]
