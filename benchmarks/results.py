"""From samples to verdicts.

A library's time is the median of its samples from all launches, by its best way. The medians of the single
launches show how far to trust it. A ratio is the peer's time over ours.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.names import OURS, TITLES
from benchmarks.rows import Row
from benchmarks.worker import Series


@dataclass(frozen=True)
class Timing:
    """All launches of one way to do one row."""

    launches: Sequence[Series]

    @property
    def way(self) -> str:
        return self.launches[0].way

    @property
    def seconds(self) -> float:
        return statistics.median(self.values("seconds"))

    @property
    def launch_medians(self) -> list[float]:
        return [Timing([launch]).seconds for launch in self.launches]

    def values(self, key: str) -> list[float]:
        return [sample[key] for launch in self.launches for sample in launch.samples if key in sample]

    def traffic(self, hosts: int) -> float:
        """Bytes that left the busiest host, over the 2(H-1)/H payloads that an allreduce must send."""
        least = 2 * (hosts - 1) / hosts * sum(self.values("payload"))
        return sum(launch.bytes_sent for launch in self.launches) / least


@dataclass(frozen=True)
class Comparison:
    row: Row
    timings: dict[str, Timing]  # By library, ours first.

    def ratio(self, peer: str) -> float | None:
        """None if a time is missing, or is a difference that noise has made zero or less."""
        if peer == OURS or not {OURS, peer} <= self.timings.keys():
            return None
        ours, theirs = self.timings[OURS].seconds, self.timings[peer].seconds
        return theirs / ours if min(ours, theirs) > 0 else None

    def verdicts(self) -> dict[str, bool]:
        """Whether each target that was measured is met, by peer. Our own is the limit on traffic or state."""
        if OURS not in self.timings:
            return {}
        targets = {peer: target for peer, target in self.row.targets.items() if peer in self.timings}
        verdicts = {peer: (self.ratio(peer) or 0) >= target for peer, target in targets.items()}
        if self.row.traffic_limit:
            verdicts[OURS] = self.timings[OURS].traffic(self.row.layout.hosts) <= self.row.traffic_limit
        if self.row.state_limit:
            verdicts[OURS] = max(self.timings[OURS].values("state")) <= self.row.state_limit
        return verdicts


def compare(row: Row, results: Sequence[Series]) -> Comparison:
    timings = {}
    for library in TITLES:
        ways: dict[str, list[Series]] = {}
        for series in results:
            if (series.row, series.library) == (row.name, library):
                ways.setdefault(series.way, []).append(series)
        if ways:
            timings[library] = min(map(Timing, ways.values()), key=lambda timing: timing.seconds)
    return Comparison(row, timings)
