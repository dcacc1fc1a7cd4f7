"""Numbers, as the report and the doctor show them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence


def duration(seconds: float) -> str:
    for unit, length in (("s", 1), ("ms", 1e-3)):
        if seconds >= length:
            value = seconds / length
            return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"
    return f"{seconds * 1e6:.0f} us"


def amount(size: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):.1f} {unit}"
    return f"{size:.0f} B"


def columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Indented lines, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        yield "  ".join(["", first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])
