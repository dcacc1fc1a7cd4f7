"""One rank's wish for one collective operation."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

from ringreduce.coordinator.signature import Signature
from ringreduce.transports.cuda.flight import Flight
from ringreduce.transports.group import Group

Site = tuple[CodeType, int]

_libraries: tuple[str, ...] = (os.path.dirname(os.path.dirname(__file__)) + os.sep,)


def look_past(directory: str) -> None:
    """Report call sites outside this directory too: a framework calls us on the user's behalf."""
    global _libraries
    _libraries += (directory + os.sep,)


def find_call_site(depth: int) -> Site:
    """The user's code, `depth` calls above our caller or more, and the instruction in it.

    Each frame that is looked at costs time, and so would the line number, which is rarely needed.
    """
    try:
        frame = sys._getframe(depth + 1)
    except ValueError:  # We were called from C, by atexit for example.
        frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_libraries) and frame.f_back:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def describe_site(site: Site) -> str:
    code, offset = site
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{os.path.basename(code.co_filename)}:{line}"


class Pending(NamedTuple):
    """A request as diagnostics see it."""

    label: str
    call_site: str


class Request:
    """Each collective is a subclass. It keeps its tensors alive until it is done."""

    signature: Signature
    site: Site | None = None
    name: str | None = None
    flight: Flight | None = None  # Only with CUDA tensors.
    done = False  # With CUDA tensors, this means that the work is queued on the GPU.
    polled_at = -math.inf  # When poll() last found it unfinished.
    short_handed = False  # It ran while some ranks had joined.
    error: BaseException | None = None
    result: Any = None
    callbacks: list[Callable[[], object]] | None = None

    def when_done(self, callback: Callable[[], object]) -> None:
        """Have it called once, after success or failure, in any thread. It must not block or raise."""
        self.callbacks = [callback]
        if self.done:
            self.call_back()

    def call_back(self) -> None:
        try:
            callback = (self.callbacks or []).pop()  # Two threads may get here, and one gets it.
        except IndexError:
            return
        callback()

    @classmethod
    def run(cls, batch: Sequence[Any], group: Group) -> None:
        """Carry out requests that all ranks have made: one, or several that are fused."""

    @property
    def label(self) -> str:
        return self.signature.collective + ("" if self.name is None else f" {self.name!r}")

    @property
    def call_site(self) -> str:
        return "" if self.site is None else describe_site(self.site)


class Join(Request):
    """Answers for this rank until every rank has joined. The result is the last one that did."""

    signature = Signature("join")

    def stand_in(self, signature: Signature) -> Request:
        """A request that contributes nothing to a joinable operation of the other ranks."""
        raise NotImplementedError
