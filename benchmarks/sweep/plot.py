"""The sweep as a picture: every cell as a dot in its family, and the worst by name."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import table
from benchmarks.collectives import Collective
from benchmarks.names import TITLES
from benchmarks.plot import INK, MISSED_COLOUR, OUR_COLOUR, PEER_COLOUR
from benchmarks.sweep.report import Gap
from benchmarks.training import KerasStep, TrainingStep

WORST = 20


def save(gaps: Sequence[Gap], title: str, subtitle: str, path: Path) -> None:
    """`gaps` all have a ratio, the worst first."""
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    figure.suptitle(title, fontweight="bold", color=INK)
    legend = "The faster of Horovod's and gloo's time, over ours. Right of the line we win."
    figure.supxlabel(f"{legend}\n{subtitle}", fontsize=9, color=INK)
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))

    families: dict[str, list[Gap]] = {}
    for gap in gaps:
        families.setdefault(_family(gap), []).append(gap)
    for position, members in enumerate(families.values()):
        heights = [position + (index * 0.618 + 0.5) % 1 * 0.5 - 0.25 for index in range(len(members))]
        left.scatter([gap.ratio for gap in members], heights, 16, list(map(_colour, members)), linewidths=0)
    _frame(
        left,
        f"All {len(gaps)} cells with a peer",
        [f"{name} ({len(each)})" for name, each in families.items()],
    )

    worst = gaps[:WORST]
    right.barh(range(len(worst)), [gap.ratio - 1 for gap in worst], 0.6, 1, color=list(map(_colour, worst)))
    for position, gap in enumerate(worst):
        label = f"{table.three_digits(gap.ratio)}x {TITLES[gap.peer]}"
        where = {"xytext": (4, 0), "textcoords": "offset points", "verticalalignment": "center"}
        right.annotate(label, (max(1, gap.ratio), position), fontsize=8, color=INK, **where)
    _frame(right, f"Our worst {len(worst)}", [gap.name for gap in worst])
    low, high = min(1, worst[0].ratio) / 1.1, max(1.5, worst[-1].ratio)
    right.set_xlim(low, high * (high / low) ** 0.6)  # Leaves room for the labels.
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _family(gap: Gap) -> str:
    work, (interface, function) = gap.comparison.row.workload, gap.name.split(".")[:2]
    if isinstance(work, (TrainingStep, KerasStep)):
        return "training steps"
    if gap.comparison.row.layout.ranks > 2:
        return "3 to 8 ranks"
    if interface != "torch":
        return "TensorFlow" if interface.startswith("tf_") else interface
    if not isinstance(work, Collective):
        return "objects" if function.endswith("_object") else "other features"
    if work.strides or work.dtype != "float32" or work.op != "Sum":
        return "types, ops and strides"
    return work.kind if work.in_turn else "async and grouped"


def _colour(gap: Gap) -> str:
    return MISSED_COLOUR if gap.verdict == "LOSE" else OUR_COLOUR


def _frame(axes: Axes, title: str, names: Sequence[str]) -> None:
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold", color=INK)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}x" if value >= 1 else f"1/{1 / value:g}")
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(length=0, labelsize=9)
    axes.grid(axis="x", color=PEER_COLOUR, linewidth=0.4)
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
