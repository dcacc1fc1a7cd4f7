"""Turns pairs of CUDA events into times on the host's clock, once the GPU has passed them."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from ringreduce.transports.cuda.gpu import Gpu, Mark
from ringreduce.transports.cuda.libraries import load_cupy

_CAPACITY = 8192
_ANCHOR_AGE = 10**9  # CUDA gives differences as float32, so the anchor has to stay near.
_PROMPT = 2 * 10**6  # An anchor that takes longer has queued behind other work.


class Stopwatch:
    def __init__(self) -> None:
        self._spans: deque[tuple[Any, Mark, Mark]] = deque()
        self._idle_stream: Any = None
        self._anchor: tuple[Mark, int] | None = None  # An event, and the host's time when it passed.

    def add(self, subject: object, start: Mark, end: Mark) -> bool:
        """False if there is no room."""
        if room := len(self._spans) < _CAPACITY:
            self._spans.append((subject, start, end))
        return room

    def read(self, patience: float) -> list[tuple[Any, int, int]]:
        """The spans that have ended, or do within `patience` seconds."""
        deadline = time.monotonic() + patience
        found: list[tuple[Any, int, int]] = []
        while self._spans and Gpu.own is not None:
            with Gpu.own.current():
                found += self._read_ended(Gpu.own)
            if not self._spans or time.monotonic() >= deadline:
                break
            time.sleep(0.005)
        return found

    def _read_ended(self, gpu: Gpu) -> list[tuple[Any, int, int]]:
        cuda = load_cupy().cuda
        if self._anchor is None or time.monotonic_ns() - self._anchor[1] > _ANCHOR_AGE:
            self._idle_stream = self._idle_stream or cuda.Stream(non_blocking=True)
            self._anchor = self._drop_anchor(gpu) or self._anchor
        if self._anchor is None:
            return []
        anchor, origin = self._anchor
        found = []
        for _ in range(len(self._spans)):
            subject, start, end = span = self._spans.popleft()
            if end.event.done:
                began = origin + round(1e6 * cuda.get_elapsed_time(anchor.event, start.event))
                length = round(1e6 * cuda.get_elapsed_time(start.event, end.event))
                found.append((subject, began, began + length))
            else:
                self._spans.append(span)
        return found

    def _drop_anchor(self, gpu: Gpu) -> tuple[Mark, int] | None:
        # The time is taken first: getting the GIL back after a call into CUDA can take milliseconds.
        before = time.monotonic_ns()
        mark = gpu.mark(self._idle_stream.ptr, timed=True)
        while not mark.event.done:
            if time.monotonic_ns() - before > _PROMPT:
                return None
        return mark, before
