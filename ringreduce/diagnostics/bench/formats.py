"""Results as lines of text. A table's and a CSV file's come as soon as they are measured."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping

from ringreduce.diagnostics.bench.measure import Result

Facts = Mapping[str, object]
Rows = Iterable[list[Result]]

_LEFT, _RIGHT = "{:>12} {:>11} {:>8} {:>8}", "  {:>10} {:>7} {:>7} {:>6}"


def table(facts: Facts, rows: Rows) -> Iterator[str]:
    for name, value in facts.items():
        listed = (
            ", ".join(f"{key}:{each}" for key, each in value.items()) if isinstance(value, dict) else value
        )
        yield f"# {name.replace('_', ' '):<15}{listed}"
    collective, wrong = "", 0
    for row in rows:
        first = row[0]
        if first.collective != collective:
            collective = first.collective
            yield "#"
            yield f"# {collective:<40}{'out of place':>35}" + f"{'in place':>35}" * (len(row) - 1)
            for left, right in [
                (("size", "count", "type", "op"), ("time", "algbw", "busbw", "wrong")),
                (("(B)", "(elements)", "", ""), ("(us)", "(GB/s)", "(GB/s)", "")),
            ]:
                yield "#" + (_LEFT.format(*left) + _RIGHT.format(*right) * len(row))[1:].rstrip()
        yield _LEFT.format(first.bytes, first.count, first.dtype, first.op or "-") + "".join(
            map(_figures, row)
        )
        wrong += sum(result.wrong for result in row)
    yield "#"
    yield f"# Wrong elements: {wrong}"


def _figures(result: Result) -> str:
    speeds = (f"{each / 1e9:.3f}" for each in (result.algorithm_bandwidth, result.bus_bandwidth))
    return _RIGHT.format(f"{result.seconds * 1e6:.1f}", *speeds, result.wrong)


def as_csv(facts: Facts, rows: Rows) -> Iterator[str]:
    """No value needs quoting."""
    shared = {name: facts[name] for name in ("ranks", "device", "transport", "compression")}
    yield ",".join([*Result._fields, *shared])
    yield from (",".join(map(str, [*result, *shared.values()])) for row in rows for result in row)


def as_json(facts: Facts, rows: Rows) -> Iterator[str]:
    results = [result for row in rows for result in row]
    right = not any(result.wrong for result in results)
    yield json.dumps({"ok": right, **facts, "results": [result._asdict() for result in results]})


FORMATS = {"table": table, "csv": as_csv, "json": as_json}
