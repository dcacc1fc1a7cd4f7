"""Time every feature through every interface beside Horovod and torch.distributed, checking every result.

A cell is named INTERFACE.WORK[.SIZE][.VARIANT...].npRANKS, such as torch.allreduce_.3.3MB.float16.np2. A
library that fails or hangs loses that cell only. The exit status is 1 if ringreduce did.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import session
from benchmarks.launch import Failure
from benchmarks.names import OURS
from benchmarks.results import compare
from benchmarks.rows import Row
from benchmarks.sweep import plot, report, start_up
from benchmarks.sweep.cells import CELLS, START_UP
from benchmarks.worker import Series


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("--only", metavar="PATTERNS", help="comma-separated glob patterns of cells, such as 'numpy.*,*.np8'")
    add("--skip", metavar="PATTERNS", help="cells to leave out")
    add("--list", action="store_true", help="print the chosen cells' names and run nothing")
    add("--peers-from", type=Path, metavar="FILE.json", help="rerun only ringreduce, beside this run's peers")
    add("--repeats", type=int, default=1, help="launches of each library (default: 1)")
    session.add_options(parser, (OURS, *report.PEERS))
    options = parser.parse_args()

    names = [cell.name for cell in CELLS + START_UP]
    skipped = session.choose(parser, "--skip", options.skip, names) if options.skip else []
    options.only = set(session.choose(parser, "--only", options.only, names)) - set(skipped)
    options.libraries = session.choose(parser, "--libraries", options.libraries, (OURS, *report.PEERS))
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    options.earlier = None
    if options.peers_from:
        try:
            earlier = json.loads(options.peers_from.read_text())
            quick = earlier["peers_quick"]
            options.earlier = [Series(**each) for each in earlier["series"] if each["library"] != OURS]
            options.earlier_failures = [
                Failure(**each) for each in earlier["failures"] if each["library"] != OURS
            ]
        except (OSError, ValueError, TypeError, KeyError) as error:
            parser.error(f"--peers-from: {options.peers_from} is not a sweep's JSON file: {error!r}")
        if quick and not options.quick:
            parser.error(f"--peers-from: {options.peers_from} is of a quick run, whose times mean nothing")
        options.libraries = [OURS]
    return options


def main() -> int:
    options = parse_arguments()
    cells = [cell for cell in CELLS + START_UP if cell.name in options.only]
    if options.list:
        print(*(cell.name for cell in cells), sep="\n")
        return 0
    remarks = session.prepare(options)
    if (on_gpu := [cell for cell in cells if cell.name.startswith("cupy.")]) and not _has_gpu():
        remarks.append(f"{len(on_gpu)} cells are left out: there is no CuPy with a GPU.")
        cells = [cell for cell in cells if cell not in on_gpu]

    results, failures = session.measure("sweep", [c for c in cells if c not in START_UP], {}, None, options)
    for cell in [cell for cell in cells if cell in START_UP]:
        taken, failed = start_up.measure(cell, options.libraries, options.repeats)
        results += taken
        failures += failed
    if options.earlier is not None:
        remarks.append(
            f"Only ringreduce was run. The peers' times are an earlier run's, from {options.peers_from}."
        )
        results += options.earlier  # Of all cells, so that this run's file can stand in for that one.
        failures += options.earlier_failures
    remarks += [session.remark(failure) for failure in failures if failure.row in options.only]
    write(cells, results, failures, remarks, options)
    return any(failure.library == OURS for failure in failures)


def write(
    cells: Sequence[Row],
    results: Sequence[Series],
    failures: Sequence[Failure],
    remarks: Sequence[str],
    options: argparse.Namespace,
) -> None:
    comparisons = [compare(cell, results) for cell in cells]
    gaps, growths = report.gaps(comparisons), list(report.growths(comparisons))
    title, machine = "The wide sweep, on one host", session.machine(cells)
    text = "\n".join([f"{title}. {machine}.\n", report.render(gaps, growths), *remarks])
    print(f"\n{text}")
    record = {
        "machine": machine,
        "remarks": remarks,
        "peers_quick": options.quick,
        "cells": [
            {
                "name": gap.name,
                "seconds": {library: timing.seconds for library, timing in gap.comparison.timings.items()},
                "ratio": gap.ratio,
                "verdict": gap.verdict,
            }
            for gap in gaps
        ],
        "growth": [growth._asdict() for growth in growths],
        "failures": list(map(dataclasses.asdict, failures)),
        "series": list(map(dataclasses.asdict, results)),
    }
    # A partial run must not overwrite the one whose peers it may want.
    name = (
        "sweep" if len(options.only) == len(CELLS + START_UP) and len(options.libraries) > 1 else "sweep-part"
    )
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / f"{name}.md").write_text(f"{text}\n")
    (options.output / f"{name}.json").write_text(json.dumps(record))
    print(f"Written: {options.output / name}.md and .json")
    if rated := [gap for gap in gaps if gap.ratio]:
        picture = (options.plot_to or options.output) / f"{name}.png"
        title += " (peers from an earlier run)" if options.peers_from else ""
        plot.save(
            rated, title + (" (a quick check, not a measurement)" if options.quick else ""), machine, picture
        )
        print(f"Plot: {picture}")


def _has_gpu() -> bool:
    """Asked in a process of its own, so that this one holds none of the GPU."""
    command = [sys.executable, "-c", "import cupy; assert cupy.cuda.runtime.getDeviceCount()"]
    return (
        bool(importlib.util.find_spec("cupy")) and not subprocess.run(command, capture_output=True).returncode
    )


if __name__ == "__main__":
    sys.exit(main())
