"""Telling a failure that another launch may cure from one that will only come again."""

from __future__ import annotations

from collections import Counter

from ringreduce.elastic.layout import Header
from ringreduce.launcher.failure import LaunchError
from ringreduce.launcher.job import Output

_TRIES = 3
_TRIES_IF_KILLED = 6  # Pre-emption comes in bursts, and gives no sign that the script is at fault.
_REPEATS = 2  # A script may commit this often on its way back to where it was.
_TRIES_IF_CRAWLING = 10  # A random number or a time makes even those commits differ from the last.
_TAIL = 16_000


class Retries:
    """It counts the failures since the job last made progress."""

    def __init__(self) -> None:
        self._commit: Header | None = None
        self._symptoms: Counter[str] = Counter()
        self._hosts: Counter[str] = Counter()
        self._crawling: Counter[str] = Counter()  # The symptoms since a launch got beyond _REPEATS.

    def reached(self, commit: Header | None) -> None:
        before, self._commit = self._commit, commit
        gained = commit.number - before.number if commit and before else commit.number if commit else 0
        if gained > _REPEATS:
            self._crawling.clear()
        if gained > _REPEATS or (gained > 0 and commit and before and commit.mark != before.mark):
            self._symptoms.clear()
            self._hosts.clear()

    def count(self, failure: LaunchError) -> int | None:
        """If it is time to give up, return how often this has happened."""
        self._symptoms[failure.symptom] += 1
        self._hosts.update(failure.hosts)
        times = self._symptoms[failure.symptom]
        if failure.status > 128:
            return times if times >= _TRIES_IF_KILLED else None
        self._crawling[failure.symptom] += 1
        if self._crawling[failure.symptom] >= _TRIES_IF_CRAWLING:
            return _TRIES_IF_CRAWLING
        return times if times >= _TRIES else None

    def suspects(self) -> list[str]:
        """The hosts on which it went wrong more than once."""
        return [name for name, times in self._hosts.items() if times > 1]


class LastWords:
    """Passes the ranks' output on, and keeps the end of what each wrote to standard error."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._tails: dict[int | str, str] = {}

    def write(self, speaker: int | str, stream: str, text: str) -> None:
        if stream == "stderr":
            self._tails[speaker] = (self._tails.get(speaker, "") + text)[-_TAIL:]
        self._output.write(speaker, stream, text)

    def congested(self) -> bool:
        return self._output.congested()

    def traceback(self, rank: int | None) -> str:
        _, start, rest = self._tails.get(-1 if rank is None else rank, "").rpartition("Traceback (most")
        return f"\n{start}{rest}".rstrip() if start else ""
