"""Tunes the CPU transport and its sizes on a process set's own transfers, one setting after another.

Every rank, joined or not, runs the same batches in the same order. All that happens here follows
from their signatures and from times that the ranks have shared, so they switch at the same batch.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ringreduce import settings
from ringreduce.coordinator.autotune.journal import Journal
from ringreduce.coordinator.autotune.search import DEFAULT, Search
from ringreduce.coordinator.request import Request
from ringreduce.coordinator.signature import FREE
from ringreduce.transports.defaults import Choice
from ringreduce.transports.group import Group, Way

_FACTORS = (0.5, 2, 4)  # The sizes that are tried, as multiples of the default.
# Small transfers count in a verdict, but say too little to bring one about.
_LARGE_BYTES = 64 << 10
_LONG_SECONDS = 1e-3  # The same, where the signature does not give the size.


class Work(NamedTuple):
    """Transfers that are alike enough to be compared."""

    collective: str
    size: int  # Rounded down to two binary digits.
    ragged: bool  # The size is that of a row.

    def __str__(self) -> str:
        return f"{self.collective} of {'rows of ' * self.ragged}{self.size} bytes"


class TransferTuner:
    def __init__(self, group: Group, journal: Journal) -> None:
        """Collective."""
        self.finished = False
        self._group, self._journal = group, journal
        self._per_sample = journal.settings.autotune_steps_per_sample
        self._untried = list(Choice._fields)
        self._ways: list[Way] = []
        self._seconds: dict[Work, list[float]] = defaultdict(list)  # Of the samples under way.
        self._large: dict[Work, None] = {}
        self._begin(journal.settings.autotune_warmup_samples)
        group.on_leaving.append(self._abandon)

    def run(self, batch: Sequence[Request]) -> None:
        """Carry out a batch of CPU tensors."""
        group, signature = self._group, batch[0].signature
        size = sum(request.signature.size for request in batch)
        if not size:
            return batch[0].run(batch, group)
        dropped = max(size.bit_length() - 2, 0)
        ragged = any(FREE in tensor.shape for tensor in signature.tensors)
        work = Work(signature.collective, size >> dropped << dropped, ragged)
        self._journal.large_transfers += size >= _LARGE_BYTES or work in self._large

        group.cpu = self._ways[self._search.turn(work)].transport
        began = time.perf_counter()
        try:
            batch[0].run(batch, group)
        finally:
            group.cpu = group.way.transport
        self._seconds[work].append((time.perf_counter() - began) * work.size / size)
        if len(self._seconds[work]) == self._per_sample:
            self._end_sample(work, self._seconds.pop(work))

    def _end_sample(self, work: Work, own: list[float]) -> None:
        search = self._search
        if search.is_complete(work):
            search.count(work)
        else:
            nanoseconds = self._group.allgather_counts([round(each * 1e9) for each in own])
            seconds = float(np.median(nanoseconds.max(axis=0))) / 1e9
            value = self._values()[search.turn(work)]
            self._journal.measured(self._setting, value, str(work), search.is_warming_up(work), seconds)
            search.add(work, seconds)
        if work.size >= _LARGE_BYTES or (work.ragged and search.typical(work) >= _LONG_SECONDS):
            self._large[work] = None
        if self._large and search.is_complete(max(self._large, key=search.weight)):
            verdict = search.verdict()
            self._journal.decided(self._setting, self._values(), verdict, "transfers")
            if verdict.winner != DEFAULT:
                self._group.adopt(self._ways[verdict.winner])
            self._begin(warmup=0)

    def _begin(self, warmup: int) -> None:
        """Free the losers, and go on to the next setting that has rivals."""
        self._ways = []
        self._seconds.clear()
        self._large.clear()
        while self._untried:
            self._setting = self._untried.pop(0)
            if rivals := self._rivals():
                self._ways = [self._group.way, *rivals]
                self._search = Search(len(self._ways), warmup, self._journal.settings.autotune_samples)
                return
        self.finished = True
        self._journal.conclude("transfers are tuned.")

    def _rivals(self) -> list[Way]:
        way, name = self._group.way, self._setting
        values: list[Any]
        if name == "transport":
            # On one host MPI has nothing over shared memory, and with a rank per host there is only the ring.
            values = ["ring"] * (way.settings.transport == "auto" and way.choice.transport == "hierarchical")
        else:
            size = 0 if getattr(way.settings, name) else getattr(way.choice, name)
            values = [int(size * factor) for factor in _FACTORS if size]
        ways = [self._group.prepare(replace(way.settings, **{name: value})) for value in values]
        return [each for each in ways if each is not None]

    def _values(self) -> list[object]:
        return [getattr(way.choice, self._setting) for way in self._ways]

    def _abandon(self) -> None:
        if self.finished:
            return
        self._ways = []
        if self._journal.large_transfers:
            taken = max(map(self._search.taken, self._large), default=0)
            self._journal.cut_short(self._setting, taken, self._search.needed, "large CPU transfers")
        else:  # As on GPUs, where a longer run would not help.
            least = settings.spell(_LARGE_BYTES)
            self._journal.conclude(f"transfers were not tuned: that takes CPU tensors of {least} or more.")
