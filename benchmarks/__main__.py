"""Time ringreduce beside its peers, through PyTorch and TensorFlow, checking every result.

The libraries are launched one at a time, in turn, several times over, and each round starts with the next
one, so a slow spell of the machine falls on all of them. The exit status is 1 if a launch failed or gave a
wrong result; a missed target only shows in the table.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch

from benchmarks import launch, plot, session, table
from benchmarks.names import LIBRARIES
from benchmarks.results import compare
from benchmarks.rows import CLUSTER, ONE_HOST, Layout, Row
from benchmarks.worker import Series
from tests.support import hosts

TARGET_RANKS = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--cluster", action="store_true", help="run between hosts made of namespaces (needs root)")
    add("--links", default="1gbit", help=f"with --cluster, any of {_names(launch.LINKS)} (default: 1gbit)")
    one_host, cluster = ([row.name for row in rows] for rows in (ONE_HOST, CLUSTER))
    add(
        "--only",
        metavar="ROWS",
        help=f"names or glob patterns, of {_names(one_host)}; with --cluster, of {_names(cluster)}",
    )
    add("--ranks", type=int, default=TARGET_RANKS, help="on one host (default: 2, which the targets are for)")
    add("--repeats", type=int, help="launches of each library (default: 4; 3 with --cluster)")
    session.add_options(parser)
    options = parser.parse_args()

    choose = functools.partial(session.choose, parser)
    options.only = choose("--only", options.only, cluster if options.cluster else one_host)
    options.libraries = choose("--libraries", options.libraries, LIBRARIES)
    options.links = choose("--links", options.links, launch.LINKS)
    if options.repeats is None:
        options.repeats = 1 if options.quick else 3 if options.cluster else 4
    if min(options.ranks, options.repeats) < 1:
        parser.error("--ranks and --repeats must be at least 1")
    if options.cluster and options.ranks != TARGET_RANKS:
        parser.error("--ranks is for one host: each row of --cluster has its own layout")
    if not options.cluster and options.links != ["1gbit"]:
        parser.error("--links needs --cluster")
    if options.cluster and not hosts.available():
        parser.error("--cluster cannot make network namespaces here: it needs root, iproute2 and util-linux")
    return options


def main() -> int:
    options = parse_arguments()
    remarks = session.prepare(options)
    rows = [row for row in (CLUSTER if options.cluster else ONE_HOST) if row.name in options.only]
    if options.ranks != TARGET_RANKS:
        movable = [row for row in rows if row.layout.ranks == TARGET_RANKS]
        rows = [dataclasses.replace(without_targets(row), layout=Layout(1, options.ranks)) for row in movable]
    crowded = [row for row in rows if row.layout.ranks_per_host > max(TARGET_RANKS, launch.CORES)]
    remarks += [
        f"{row.name} has no targets here: its ranks outnumber the cores." for row in crowded if row.targets
    ]
    rows = [without_targets(row) if row in crowded else row for row in rows]
    calibrated = {row.name: calibrate(row) for row in rows}
    remarks += [f"Calibrated for {name}: {json.dumps(found)}." for name, found in calibrated.items() if found]

    status = 0
    for link_name in options.links if options.cluster else [None]:
        link = launch.LINKS[link_name] if link_name else None
        results, failed = session.measure("cluster" if link else "one-host", rows, calibrated, link, options)
        status |= bool(failed)
        report(
            f"cluster-{link_name}" if link else "one-host",
            f"Namespace hosts on one machine, {link.title}" if link else f"{options.ranks} ranks on one host",
            [without_targets(row) for row in rows] if link and not link.has_targets else rows,
            results,
            remarks + [session.remark(failure) for failure in failed],
            options,
        )
    return status


def without_targets(row: Row) -> Row:
    return dataclasses.replace(row, targets={}, traffic_limit=None, state_limit=None)


def calibrate(row: Row) -> dict[str, Any]:
    torch.set_num_threads(launch.threads_per_rank(row.layout))
    return row.workload.calibrate()


def report(
    name: str,
    title: str,
    rows: Sequence[Row],
    results: Sequence[Series],
    remarks: Sequence[str],
    options: argparse.Namespace,
) -> None:
    comparisons = [compare(row, results) for row in rows]
    machine = session.machine(rows)
    text = "\n".join([f"{title}. {machine}.\n", table.render(comparisons), *remarks])
    print(f"\n{text}")
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / f"{name}.md").write_text(f"{text}\n")
    (options.output / f"{name}.json").write_text(
        json.dumps([dataclasses.asdict(series) for series in results])
    )
    if measured := [comparison for comparison in comparisons if comparison.timings]:
        picture = (options.plot_to or options.output) / f"{name}.png"
        plot.save(
            measured,
            f"{title} (a quick check, not a measurement)" if options.quick else title,
            machine,
            picture,
        )
        print(f"Plot: {picture}")


def _names(names: Collection[str]) -> str:
    return ",".join(names)


if __name__ == "__main__":
    sys.exit(main())
