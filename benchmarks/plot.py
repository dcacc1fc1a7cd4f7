"""The comparisons as a picture: a panel per row, a bar per library, a dot per launch."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import table
from benchmarks.names import OURS, TITLES
from benchmarks.results import Comparison

OUR_COLOUR, PEER_COLOUR, MISSED_COLOUR, INK = "#0b6fb8", "#b9c0c8", "#c62828", "#22272e"
COLUMNS, BARS = 2, 4


def save(comparisons: Sequence[Comparison], title: str, subtitle: str, path: Path) -> None:
    panel_rows = -(-len(comparisons) // COLUMNS)
    figure = Figure(figsize=(12, 0.9 + 1.6 * panel_rows), layout="constrained")
    figure.suptitle(title, fontweight="bold", color=INK)
    legend = (
        "Shorter is better. Bars are medians, dots single launches; ratios are the peer's time over ours."
    )
    figure.supxlabel(f"{legend}\n{subtitle}", fontsize=9, color=INK)
    for index, comparison in enumerate(comparisons):
        _panel(figure.add_subplot(panel_rows, COLUMNS, index + 1), comparison)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _panel(axes: Axes, comparison: Comparison) -> None:
    ends = {library: max(0, *timing.launch_medians) for library, timing in comparison.timings.items()}
    for position, (library, timing) in enumerate(comparison.timings.items()):
        axes.barh(position, timing.seconds, 0.7, color=OUR_COLOUR if library == OURS else PEER_COLOUR)
        axes.plot(timing.launch_medians, [position] * len(timing.launches), ".", color=INK, markersize=3)
        target = table.target(comparison, library)
        words = [table.duration(timing.seconds), table.ratio(comparison, library), target and f"({target})"]
        axes.annotate(
            "   ".join(filter(None, words)),
            (ends[library], position),
            xytext=(6, 0),
            textcoords="offset points",
            verticalalignment="center",
            fontsize=9,
            color=INK if comparison.verdicts().get(library, True) else MISSED_COLOUR,
        )
    axes.set_title(comparison.row.title, loc="left", fontsize=10, fontweight="bold", color=INK)
    axes.set_yticks(range(len(ends)), [TITLES[library] for library in ends], fontsize=9)
    axes.set_ylim(max(BARS, len(ends)) - 0.5, -0.5)
    axes.set_xlim(0, 1.9 * max(ends.values()) or 1)  # Leaves room for the longest bar's label.
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
