"""The exceptions that users see, and the wording that their messages share."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby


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
