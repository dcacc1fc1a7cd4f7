"""The comparisons as a table that reads well in a terminal and as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.names import OURS, TITLES
from benchmarks.results import Comparison, Timing

HEADER = ["Work", "Library", "Median", "Range of launches", "Ratio", "Target", "Notes"]


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e3, "ms") if abs(seconds) >= 0.9995e-3 else (seconds * 1e6, "us")
    return f"{three_digits(value)} {unit}"


def ratio(comparison: Comparison, library: str) -> str:
    value = comparison.ratio(library)
    return f"{three_digits(value)}x" if value else ""


def target(comparison: Comparison, library: str) -> str:
    met = comparison.verdicts().get(library)
    if met is None:
        return ""
    row = comparison.row
    if library == OURS:
        goal = f"{'traffic' if row.traffic_limit else 'state'} <= {row.our_limit:g}"
    else:
        goal = f"{row.targets[library]:g}x"
    return f"{goal} {'met' if met else 'MISSED'}"


def markdown(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in ruled)


def render(comparisons: Sequence[Comparison]) -> str:
    text = markdown([HEADER, *(line for comparison in comparisons for line in _lines(comparison))])
    text += "\nA ratio is the peer's time over ringreduce's."
    if any(comparison.row.traffic_limit for comparison in comparisons):
        text += " Traffic is the bytes leaving the busiest of H hosts, over 2(H-1)/H payloads."
    if any(comparison.row.state_limit for comparison in comparisons):
        text += " State is the largest rank's share of the optimizer's."
    if "UNSTEADY" in text:
        text += "\nUNSTEADY: launches differ more than twofold. Run that row again, with more --repeats."
    if targets := sum(len(c.row.targets) + bool(c.row.our_limit) for c in comparisons):
        verdicts = [met for comparison in comparisons for met in comparison.verdicts().values()]
        text += f"\nTargets: {sum(verdicts)} met, {verdicts.count(False)} missed"
        text += f", {targets - len(verdicts)} not measured." if targets > len(verdicts) else "."
    return text


def _lines(comparison: Comparison) -> Iterator[list[str]]:
    for index, (library, timing) in enumerate(comparison.timings.items()):
        medians = timing.launch_medians
        yield [
            "" if index else comparison.row.title,
            TITLES[library],
            duration(timing.seconds),
            f"{duration(min(medians))} to {duration(max(medians))}" if len(medians) > 1 else "",
            ratio(comparison, library),
            target(comparison, library),
            ", ".join(_notes(timing, comparison.row.layout.hosts)),
        ]


def _notes(timing: Timing, hosts: int) -> Iterator[str]:
    if timing.seconds <= 0:
        yield "lost in the noise"
    elif max(timing.launch_medians) > 2 * min(timing.launch_medians):
        yield "UNSTEADY"
    if plain := timing.values("plain"):
        yield f"plain step {duration(statistics.median(plain))}"
    if hosts > 1 and max(timing.values("payload"), default=0) >= 1 << 20:  # Below that, headers dominate.
        yield f"traffic {timing.traffic(hosts):.3f}"
    if state := timing.values("state"):
        yield f"state {max(state):.3f}"
    if errors := timing.values("error"):
        yield f"matrices' updates off by up to {max(errors):.1%}"
    if timing.way:
        yield timing.way


def three_digits(value: float) -> str:
    return f"{value:.{0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2}f}"
