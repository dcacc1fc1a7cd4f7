"""Where each rank's time went, and whom it waited for."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ringreduce.diagnostics.report.trace import Call, Rank, Span, Trace
from ringreduce.errors import RingreduceError

USES = ("own work", "waiting for others", "transfer", "negotiation")
OWN_WORK, WAITING, TRANSFER, NEGOTIATION = range(len(USES))
SLICES = 120  # Of the whole time, for the plot.
_WORTH_BLAMING = 0.03  # Of the other ranks' time.


@dataclass
class Account:
    """One rank's time, in seconds."""

    uses: NDArray[np.float64]  # For each of USES.
    course: NDArray[np.float64]  # For each slice, the share of each use.
    transferring: float
    hidden: float  # Transferring while the rank did its own work.
    delay_caused: float = 0  # To each of the other ranks, on average.
    times_last: int = 0


class Analysis:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        ranks = {number: rank for number, rank in sorted(trace.ranks.items()) if rank.calls or rank.pending}
        if not ranks:
            raise RingreduceError(
                "the timeline holds no collective. Call start_timeline() before the steps that it should "
                "show, and stop_timeline() after them."
            )
        times = [time for rank in ranks.values() for time in _extent(rank)]
        self._edges = np.linspace(min(times), max(*times, min(times) + 1), SLICES + 1)
        self.seconds = float(self._edges[-1] - self._edges[0]) / 1e6

        self._last: dict[Call, tuple[int, int]] = {}  # When the last rank came, and which it was.
        present: Counter[Call] = Counter()
        for number, rank in ranks.items():
            present.update(rank.calls.keys())
            for call, (came, _) in rank.calls.items():
                self._last[call] = max(self._last.get(call, (came, number)), (came, number))
        shared = [self._last[call][1] for call, count in present.items() if count > 1]
        self.shared_calls = len(shared)

        self._lost_to = np.zeros(max(ranks) + 1)
        self.accounts = {number: self._account(rank) for number, rank in ranks.items()}
        for number, count in Counter(shared).items():
            self.accounts[number].times_last = count
            self.accounts[number].delay_caused = float(self._lost_to[number]) / (len(ranks) - 1)

    @property
    def stragglers(self) -> list[int]:
        """The ranks that others wait for most, worst first; none if that is little, or is most of them."""
        delays = {number: account.delay_caused for number, account in self.accounts.items()}
        worst = max(delays.values())
        late = sorted((number for number in delays if delays[number] > worst / 2), key=lambda n: -delays[n])
        matters = sum(delays[number] for number in late) > _WORTH_BLAMING * self.seconds
        return late if matters and len(late) <= len(delays) / 2 else []

    def share(self, use: int) -> float:
        uses = np.sum([account.uses for account in self.accounts.values()], axis=0)
        return float(uses[use] / (uses.sum() or 1))

    def _account(self, rank: Rank) -> Account:
        # Until the last rank comes to a call. Where calls overlap, the earlier one gets the time.
        waits, culprits, covered = [], [], -np.inf
        for came, until, culprit in sorted((span[0], *self._last[call]) for call, span in rank.calls.items()):
            if until > max(came, covered):
                waits.append((int(max(came, covered)), until))
                culprits.append(culprit)
                covered = until

        # Cut the time wherever anything begins or ends, so that each piece has one use.
        blocked, transfers, waiting = (_array(spans) for spans in (rank.blocked, rank.transfers, waits))
        cuts = np.unique(np.concatenate([_extent(rank), blocked.ravel(), transfers.ravel(), waiting.ravel()]))
        starts, lengths = cuts[:-1], np.diff(cuts) / 1e6
        is_blocked, is_moving, is_waiting = (_covers(each, starts) for each in (blocked, transfers, waiting))
        use = np.select([~is_blocked, is_waiting, is_moving], [OWN_WORK, WAITING, TRANSFER], NEGOTIATION)

        lost = use == WAITING
        whose = np.array(culprits, int)[np.searchsorted(waiting[:, 0], starts[lost], "right") - 1]
        np.add.at(self._lost_to, whose, lengths[lost])
        so_far = [np.concatenate([[0], np.cumsum(lengths * (use == each))]) for each in range(len(USES))]
        course = np.diff([np.interp(self._edges, cuts, each) for each in so_far]).T * SLICES / self.seconds
        moving = lengths * (is_moving & ~lost)
        return Account(
            np.array([each[-1] for each in so_far]), course, moving.sum(), moving[~is_blocked].sum()
        )


def _extent(rank: Rank) -> Span:
    spans = [*rank.calls.values(), *rank.blocked, *((time, time) for _, time in rank.pending)]
    return min(began for began, _ in spans), max(ended for _, ended in spans)


def _array(spans: list[Span]) -> NDArray[np.int64]:
    return np.array(spans, np.int64).reshape(-1, 2)


def _covers(spans: NDArray[np.int64], times: NDArray[np.int64]) -> NDArray[np.bool_]:
    begun, ended = (np.searchsorted(np.sort(side), times, "right") for side in spans.T)
    return np.greater(begun, ended)
