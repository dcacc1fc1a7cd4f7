"""The report as one HTML file. It is built as a tree, so that no name can turn into markup."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from ringreduce.diagnostics.report.analysis import SLICES, USES
from ringreduce.diagnostics.report.summary import Summary
from ringreduce.diagnostics.words import duration
from ringreduce.errors import printable

_COLOURS = ("#b9cde0", "#e69f00", "#0072b2", "#cc79a7")  # Of USES. Colour-blind readers can tell them apart.
_HIDDEN, _BLAMED = "#009e73", "#d55e00"
_ROW, _LEFT = 24, 64  # In pixels.

_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1020px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 22px; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 16px; margin: 22px 0 2px }
p { margin: 2px 0 8px; overflow-wrap: anywhere }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 0 32px }
.pair section { display: grid; grid-template-rows: subgrid; grid-row: span 3 }
svg { width: 100%; font-size: 13px; fill: currentColor }
.key { margin-right: 18px; white-space: nowrap }
.key::before { content: ""; display: inline-block; width: 11px; height: 11px; margin-right: 5px;
  background: var(--colour) }
.wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: 3px 0 3px 14px; border-bottom: 1px solid #8884; white-space: nowrap }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
"""

Part = tuple[float, str, str]  # Its length, its colour and what it says under the pointer.


def render(summary: Summary, title: str) -> str:
    page = Element("html", lang="en")
    head, body = _add(page, "head"), _add(page, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    _add(head, "meta", http_equiv="Content-Security-Policy", content=policy)
    _add(head, "title", printable(title))
    _add(head, "style", _STYLE)
    _add(body, "h1", printable(title))
    for sentence in [f"{summary.headline}.", *summary.notes]:
        _add(body, "p", sentence)

    analysis = summary.analysis
    accounts = {rank: analysis.accounts[rank] for rank in summary.shown}
    time, straggler, hidden = summary.answers.items()

    section = _section(body, *time)
    legend = _add(section, "p")
    for use, colour in zip(USES, _COLOURS, strict=True):
        _add(legend, "span", use, class_="key", style=f"--colour: {colour}")
    totals = {
        rank: (list(zip(account.uses, _COLOURS, USES, strict=True)), "") for rank, account in accounts.items()
    }
    _bars(section, totals, width=1020, margin=0)
    _course(_section(body, "Over time"), summary)

    pair, late = _add(body, "div", class_="pair"), analysis.stragglers
    delays = {
        rank: (
            [(account.delay_caused, _BLAMED if rank in late else _COLOURS[1], "the others waited")],
            duration(account.delay_caused),
        )
        for rank, account in accounts.items()
    }
    _bars(_section(pair, *straggler), delays, width=494, margin=70)
    transfers = {
        rank: (
            [(each.hidden, _HIDDEN, "hidden"), (each.transferring - each.hidden, _COLOURS[2], "not hidden")],
            f"{duration(each.hidden)} of {duration(each.transferring)}",
        )
        for rank, each in accounts.items()
    }
    _bars(_section(pair, *hidden), transfers, width=494, margin=140)

    _table(_section(body, "Costliest operations, on the average rank"), summary.operations())
    _table(_section(body, "Ranks"), summary.ranks())
    return f"<!DOCTYPE html>\n{tostring(page, 'unicode', method='html')}\n"


def _add(parent: Element, tag: str, text: str | None = None, /, **attributes: object) -> Element:
    spelled = {
        name.strip("_").replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
        for name, value in attributes.items()
    }
    element = SubElement(parent, tag, spelled)
    element.text = text
    return element


def _section(parent: Element, heading: str, answer: str = "") -> Element:
    section = _add(parent, "section")
    _add(section, "h2", heading)
    if answer:
        _add(section, "p", answer[0].upper() + answer[1:])
    return section


def _plot(parent: Element, ranks: Sequence[int], width: int, row: int, below: int = 0) -> Element:
    plot = _add(parent, "svg", viewBox=f"0 0 {width} {len(ranks) * row + below}", role="img")
    plot.set("aria-label", parent.findtext("h2", ""))
    for index, rank in enumerate(ranks):
        _add(plot, "text", f"rank {rank}", x=0, y=index * row + row // 2 + 2)
    return plot


def _bars(parent: Element, rows: dict[int, tuple[list[Part], str]], width: int, margin: int) -> None:
    """A stacked bar for each rank, with a caption in the margin."""
    plot = _plot(parent, list(rows), width, _ROW)
    longest = max(sum(part[0] for part in parts) for parts, _ in rows.values())
    scale = (width - _LEFT - margin) / (longest or 1)
    for index, (parts, caption) in enumerate(rows.values()):
        x, y = float(_LEFT), index * _ROW
        for seconds, colour, meaning in parts:
            bar = _add(plot, "rect", x=x, y=y, width=seconds * scale, height=_ROW - 5, fill=colour)
            _add(bar, "title", f"{meaning}: {duration(seconds)}")
            x += seconds * scale
        _add(plot, "text", caption, x=x + 6, y=y + _ROW // 2 + 2)


def _course(parent: Element, summary: Summary) -> None:
    """For each rank, the shares of the uses stacked, from the trace's beginning to its end."""
    width, row, analysis = 1020, 36, summary.analysis
    plot = _plot(parent, summary.shown, width, row, below=16)
    step = (width - _LEFT) / SLICES
    for index, rank in enumerate(summary.shown):
        floor = (index + 1) * row - 5
        # The tallest first, so that each covers the lower part of the one before.
        tops = analysis.accounts[rank].course[:, ::-1].cumsum(axis=1)[:, ::-1]
        for shares, colour in zip(tops.T, _COLOURS, strict=True):
            outline = "".join(f"V{floor - share * (row - 5):.1f}h{step:.3f}" for share in shares)
            _add(plot, "path", d=f"M{_LEFT} {floor}{outline}V{floor}Z", fill=colour)
    for quarter, anchor in enumerate(["start", "middle", "middle", "middle", "end"]):
        label = duration(analysis.seconds * quarter / 4) if quarter else "0"
        x = _LEFT + (width - _LEFT) * quarter / 4
        _add(plot, "text", label, x=x, y=len(summary.shown) * row + 11, text_anchor=anchor)


def _table(parent: Element, rows: Sequence[Sequence[str]]) -> None:
    table = _add(_add(parent, "div", class_="wide"), "table")
    for index, cells in enumerate(rows):
        row = _add(table, "tr")
        for cell in cells:
            _add(row, "td" if index else "th", cell)
