"""The exceptions that users see, and the wording that their messages share."""

from __future__ import annotations

import signal
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from typing import TypeVar

_MOST_ROWS = 16
_MOST_HOSTS = 6

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class RingreduceError(RuntimeError):
    """A collective operation, or the job's start, failed."""


class MismatchError(RingreduceError):
    """The ranks asked for different things. Every rank raises it, and the job stays usable."""


class PeerLeftError(RingreduceError):
    """A rank that the operation needs has shut down or exited."""


HorovodInternalError = RingreduceError


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1', or 'ranks 0, 2-7'."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def name_hosts(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - _MOST_HOSTS} more hosts" if len(unique) > _MOST_HOSTS else ""
    return ", ".join(unique[:_MOST_HOSTS]) + more


def name_signal(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def by_value(pairs: Iterable[tuple[T, K]]) -> dict[K, list[T]]:
    """For each value, the ranks or hosts that have it."""
    holders: dict[K, list[T]] = {}
    for holder, value in pairs:
        holders.setdefault(value, []).append(holder)
    return holders


def rank_table(said: Iterable[tuple[int, str | tuple[str, ...]]]) -> list[str]:
    """Indented lines in columns: one for each thing said, after the ranks that say it."""
    rows = [
        (name_ranks(set(ranks)), *((cells,) if isinstance(cells, str) else cells))
        for cells, ranks in by_value(said).items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows[:_MOST_ROWS], strict=True)]
    return capped(["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows], _MOST_ROWS)


def capped(lines: Sequence[str], most: int) -> list[str]:
    return [*lines[:most], f"  and {len(lines) - most} more"] if len(lines) > most else list(lines)


def printable(text: str) -> str:
    """Spell out control characters, so that no terminal obeys them and none hides or reorders the rest."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
