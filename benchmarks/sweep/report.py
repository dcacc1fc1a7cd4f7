"""The cells sorted by their gap to the best peer, and how time grows with size."""

from __future__ import annotations

import dataclasses
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks import table
from benchmarks.collectives import Collective
from benchmarks.names import GLOO, HOROVOD, OURS, TITLES
from benchmarks.results import Comparison
from benchmarks.sweep.cells import OUT_OF_CACHE

PEERS = (HOROVOD, GLOO)
GROWTH_LIMIT = 12  # For ten times the size.


class Gap(NamedTuple):
    comparison: Comparison
    peer: str | None  # The fastest.
    ratio: float | None  # Its time over ours.
    verdict: str

    @property
    def name(self) -> str:
        return self.comparison.row.name


class Growth(NamedTuple):
    small: str
    large: str
    factors: dict[str, float]  # By library: how many times longer ten times the size takes.

    @property
    def met(self) -> bool:
        return self.factors[OURS] <= GROWTH_LIMIT


def gaps(comparisons: Sequence[Comparison]) -> list[Gap]:
    """The worst first."""
    order = {"MISSING": 0, "LOSE": 1, "": 1, "lost in the noise": 2, "no peer": 3}
    return sorted(map(_gap, comparisons), key=lambda gap: (order[gap.verdict], gap.ratio or 0))


def _gap(comparison: Comparison) -> Gap:
    timings = comparison.timings
    peer = min((each for each in PEERS if each in timings), key=lambda p: timings[p].seconds, default=None)
    if OURS not in timings or peer is None:
        return Gap(comparison, peer, None, "no peer" if OURS in timings else "MISSING")
    ratio = comparison.ratio(peer)
    lose = timings[OURS].seconds > max(0, timings[peer].seconds)
    return Gap(comparison, peer, ratio, "LOSE" if lose else "" if ratio else "lost in the noise")


def growths(comparisons: Sequence[Comparison]) -> Iterator[Growth]:
    """Of cells that differ in size only, and are out of cache."""
    large = [
        (each, each.row.workload)
        for each in comparisons
        if isinstance(each.row.workload, Collective)
        and each.row.workload.sizes[0] >= OUT_OF_CACHE
        and OURS in each.timings
    ]
    for (small, work), (big, more) in itertools.combinations(sorted(large, key=lambda c: c[1].sizes), 2):
        if (dataclasses.replace(work, sizes=more.sizes), small.row.layout) == (more, big.row.layout):
            tenfold = 10 * work.sizes[0] / more.sizes[0]
            factors = {
                library: tenfold * big.timings[library].seconds / timing.seconds
                for library, timing in small.timings.items()
                if library in big.timings
            }
            yield Growth(small.row.name, big.row.name, factors)


def render(found: Sequence[Gap], grown: Sequence[Growth]) -> str:
    libraries = (OURS, *PEERS)
    titles = [TITLES[library] for library in libraries]
    lines = [["Cell", *titles, "Ratio", "Verdict", "Notes"]]
    for gap in found:
        timings = gap.comparison.timings
        times = [table.duration(timings[each].seconds) if each in timings else "" for each in libraries]
        ratio = f"{table.three_digits(gap.ratio)}x" if gap.ratio else ""
        lines.append([gap.name, *times, ratio, gap.verdict, "; ".join(_notes(gap))])
    text = table.markdown(lines)
    text += "\nA ratio is the fastest peer's time over ringreduce's."
    text += " Steps, fits and the launcher show the time added to the plain one.\n"
    if grown:
        lines = [["Ten times the size, from", "to", *titles, f"At most {GROWTH_LIMIT}x"]]
        for growth in grown:
            factors = [f"{growth.factors[each]:.1f}x" if each in growth.factors else "" for each in libraries]
            lines.append([growth.small, growth.large, *factors, "met" if growth.met else "MISSED"])
        text += f"\n{table.markdown(lines)}"
    verdicts = [gap.verdict for gap in found]
    text += f"\nOf {len(found)} cells: {verdicts.count('')} won, {verdicts.count('LOSE')} lost, "
    text += f"{verdicts.count('no peer')} without a peer, "
    text += f"{verdicts.count('lost in the noise')} lost in the noise, "
    return text + f"{verdicts.count('MISSING')} without a time of ours."


def _notes(gap: Gap) -> Iterator[str]:
    timings = gap.comparison.timings
    if OURS in timings and (plain := timings[OURS].values("plain")):
        yield f"plain {table.duration(statistics.median(plain))}"
    if gap.peer and timings[gap.peer].way:
        yield f"{TITLES[gap.peer]}: {timings[gap.peer].way}"
