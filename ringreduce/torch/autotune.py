"""Tunes the size of a bucket on whole steps, since what it changes is the overlap with backward."""

from __future__ import annotations

import time
from collections import Counter

import numpy as np
import torch

from ringreduce.collectives.allreduce import Allreduce
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.ops import ReduceOp
from ringreduce.coordinator.autotune.journal import Journal
from ringreduce.coordinator.autotune.search import Search
from ringreduce.settings import MIB
from ringreduce.torch.gradient import Policy
from ringreduce.torch.reducer import Reducer

_SIZES = (1 * MIB, 4 * MIB, 16 * MIB, 64 * MIB)
_WORK = "step"

tuners: dict[Reducer, BucketTuner] = {}  # Those that are still at work.


def start(reducer: Reducer) -> None:
    journal = reducer.coordinator.rounds.journal
    if journal is not None and not reducer.bucket_bytes:
        tuners[reducer] = BucketTuner(reducer, journal)


class BucketTuner:
    def __init__(self, reducer: Reducer, journal: Journal) -> None:
        self._reducer, self._journal = reducer, journal
        self._per_sample = journal.settings.autotune_steps_per_sample
        self._sizes: list[int] = []
        self._search: Search | None = None  # Until a step shows a model that fills several buckets.
        # By optimizer, since several may step in one iteration. The first to have enough ends the sample.
        self._steps: Counter[int] = Counter()
        self._began: dict[int, tuple[float, int]] = {}
        self._planned = False
        reducer.coordinator.group.on_leaving.append(self._abandon)

    def stepped(self, policy: Policy) -> None:
        """Collective: every rank is in this optimizer's step(), none has joined, and nothing is in flight."""
        search = self._search = self._search or self._make_search(policy)
        if search is None:
            return
        if not self._planned:  # The pass that plans the buckets is slower than the rest.
            self._planned = True
            self._steps.clear()
        steps = self._steps[policy.number]
        self._steps[policy.number] += 1
        if steps == 0:
            self._began[policy.number] = self._read(policy)
        elif steps == self._per_sample:
            self._end_sample(search, np.subtract(self._read(policy), self._began[policy.number]) / steps)

    def _make_search(self, policy: Policy) -> Search | None:
        total = sum(parameter.nbytes for parameter in policy.parameters)
        splitting = [size for size in _SIZES if size < total]
        if not splitting or policy.low_rank:  # PowerSGD always has one bucket.
            return None
        self._sizes = [0, *_SIZES[: len(splitting) + 1]]  # All larger ones give the same single bucket.
        chosen = self._journal.settings
        return Search(len(self._sizes), chosen.autotune_warmup_samples, chosen.autotune_samples)

    def _read(self, policy: Policy) -> tuple[float, int]:
        """The time, and how many transfers the other tuner has tried its candidates on."""
        for device in {parameter.device for parameter in policy.parameters if parameter.is_cuda}:
            torch.cuda.synchronize(device)
        return time.perf_counter(), self._journal.large_transfers

    def _end_sample(self, search: Search, per_step: np.ndarray) -> None:
        reducer, coordinator = self._reducer, self._reducer.coordinator
        request = Allreduce(ARRAYS, coordinator.group, (per_step,), ReduceOp.Max, in_place=True)
        coordinator.run(request, "the time of a step, for --autotune")
        seconds, transfers = per_step.tolist()
        self._planned = False
        if transfers >= 1:  # The transport goes first, unless these steps hardly use it.
            return
        warmup = search.is_warming_up(_WORK)
        self._journal.measured("bucket_bytes", reducer.bucket_bytes, _WORK, warmup, seconds)
        search.add(_WORK, seconds)
        size = self._sizes[search.turn(_WORK)]
        if search.is_complete(_WORK):
            verdict = search.verdict()
            size = self._sizes[verdict.winner]
            self._journal.decided("bucket_bytes", self._sizes, verdict, "steps")
            self._journal.conclude("buckets are tuned.")
            del tuners[reducer]
        if size != reducer.bucket_bytes:
            reducer.bucket_bytes = size
            reducer.forget_plan()

    def _abandon(self) -> None:
        if tuners.pop(self._reducer, None) and self._search:
            self._journal.cut_short("bucket_bytes", self._search.taken(_WORK), self._search.needed, "steps")
