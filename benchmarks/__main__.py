"""Time ringreduce beside its peers, through PyTorch and TensorFlow, checking every result.

The libraries are launched one at a time, in turn, several times over, and each round starts with the next
one, so a slow spell of the machine falls on all of them. The exit status is 1 if a launch failed or gave a
wrong result; a missed target only shows in the table.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import json
import platform
import re
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import horovod_environment, launch, plot, table
from benchmarks.libraries import FRAMEWORKS, HOROVOD, OURS, TENSORFLOW, TITLES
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
    add("--only", metavar="ROWS", help=f"any of {_names(one_host)}; with --cluster, of {_names(cluster)}")
    add("--libraries", help=f"any of {_names(TITLES)}")
    add("--ranks", type=int, default=TARGET_RANKS, help="on one host (default: 2, which the targets are for)")
    add("--repeats", type=int, help="launches of each library (default: 4; 3 with --cluster)")
    add("--quick", action="store_true", help="only check that everything runs and is right")
    add("--output", type=Path, default=launch.ROOT / "build" / "benchmarks", metavar="FOLDER")
    add("--plot-to", type=Path, metavar="FOLDER", help="put the plots here instead, for example in docs")
    options = parser.parse_args()

    def choose(flag: str, text: str | None, known: Collection[str]) -> list[str]:
        chosen = list(dict.fromkeys(text.split(",") if text else known))
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"{flag}: {_names(unknown)} is not among {_names(known)}")
        return chosen

    options.only = choose("--only", options.only, cluster if options.cluster else one_host)
    options.libraries = choose("--libraries", options.libraries, TITLES)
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
    remarks = ["A quick run: the results were checked, but the times mean nothing."] if options.quick else []
    if HOROVOD in options.libraries:
        try:
            horovod_environment.ensure()
        except horovod_environment.Unavailable as reason:
            remarks.append(f"Horovod's column is missing: {reason}.")
            options.libraries.remove(HOROVOD)

    rows = [row for row in (CLUSTER if options.cluster else ONE_HOST) if row.name in options.only]
    if not options.cluster:
        rows = [dataclasses.replace(row, layout=Layout(1, options.ranks)) for row in rows]
    calibrated = {row.name: calibrate(row) for row in rows}
    remarks += [f"Calibrated for {name}: {json.dumps(found)}." for name, found in calibrated.items() if found]

    status = 0
    for link_name in options.links if options.cluster else [None]:
        link = launch.LINKS[link_name] if link_name else None
        results, failed = measure(rows, calibrated, link, options)
        status |= bool(failed)
        has_targets = link.has_targets if link else options.ranks == TARGET_RANKS
        report(
            f"cluster-{link_name}" if link else "one-host",
            f"Namespace hosts on one machine, {link.title}" if link else f"{options.ranks} ranks on one host",
            rows
            if has_targets
            else [dataclasses.replace(row, targets={}, traffic_limit=None) for row in rows],
            results,
            remarks + [f"{TITLES[library]} FAILED, so its times are left out." for library in failed],
            options,
        )
    return status


def calibrate(row: Row) -> dict[str, Any]:
    torch.set_num_threads(launch.threads_per_rank(row.layout))
    return row.workload.calibrate()


def measure(
    rows: Sequence[Row],
    calibrated: dict[str, dict[str, Any]],
    link: launch.Link | None,
    options: argparse.Namespace,
) -> tuple[list[Series], list[str]]:
    """Returns the samples, and the libraries that failed."""
    results: list[Series] = []
    failed: list[str] = []
    for repeat in range(options.repeats):
        first = repeat % max(1, len(options.libraries))
        for layout, framework in dict.fromkeys((row.layout, row.workload.framework) for row in rows):
            alike = [row for row in rows if (row.layout, row.workload.framework) == (layout, framework)]
            for library in options.libraries[first:] + options.libraries[:first]:
                names = [row.name for row in alike if row.with_peers or library == OURS]
                if library in failed or not names or library not in FRAMEWORKS[framework]:
                    continue
                start = time.monotonic()
                try:
                    results += launch.run(
                        library, {n: calibrated[n] for n in names}, layout, link, options.quick
                    )
                    outcome = f"{time.monotonic() - start:.0f} s"
                except launch.Failed as reason:
                    failed.append(library)
                    outcome = f"FAILED, {reason}"
                print(
                    f"[{repeat + 1}/{options.repeats}] {library} {_names(names)}: {outcome}", file=sys.stderr
                )
    return [series for series in results if series.library not in failed], failed


def report(
    name: str,
    title: str,
    rows: Sequence[Row],
    results: Sequence[Series],
    remarks: Sequence[str],
    options: argparse.Namespace,
) -> None:
    comparisons = [compare(row, results) for row in rows]
    machine = f"{_processor()}, {launch.CORES} cores, PyTorch {torch.__version__} (Horovod on its own 2.1)"
    if any(row.workload.framework == TENSORFLOW for row in rows):
        machine += f", TensorFlow {_tensorflow_version()} (Horovod on 2.15)"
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


def _processor() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def _tensorflow_version() -> str:
    """Without importing it."""
    packages = importlib.metadata.packages_distributions().get(TENSORFLOW)
    return importlib.metadata.version(packages[0]) if packages else "missing"


def _names(names: Collection[str]) -> str:
    return ",".join(names)


if __name__ == "__main__":
    sys.exit(main())
