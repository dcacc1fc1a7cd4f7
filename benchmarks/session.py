"""What the rows and the sweep share: their options, the order of launches, and the machine's description."""

from __future__ import annotations

import argparse
import fnmatch
import importlib.metadata
import platform
import re
import signal
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import horovod_environment, launch
from benchmarks.launch import Failure
from benchmarks.names import FRAMEWORKS, HOROVOD, LIBRARIES, TENSORFLOW, TITLES
from benchmarks.rows import Row
from benchmarks.worker import Series


def add_options(parser: argparse.ArgumentParser, libraries: Sequence[str] = LIBRARIES) -> None:
    add = parser.add_argument
    add("--libraries", help=f"any of {','.join(libraries)}")
    add("--quick", action="store_true", help="only check that everything runs and is right")
    add("--output", type=Path, default=launch.ROOT / "build" / "benchmarks", metavar="FOLDER")
    add("--plot-to", type=Path, metavar="FOLDER", help="put the plots here instead, for example in docs")


def choose(parser: argparse.ArgumentParser, flag: str, text: str | None, known: Collection[str]) -> list[str]:
    """The names that match any of the comma-separated glob patterns."""
    chosen: list[str] = []
    for pattern in (text or "*").split(","):
        if not (matches := fnmatch.filter(known, pattern)):
            parser.error(f"{flag}: {pattern!r} matches none of {', '.join(known)}")
        chosen += matches
    return list(dict.fromkeys(chosen))


def prepare(options: argparse.Namespace) -> list[str]:
    """Install Horovod or leave it out. Returns the report's first remarks."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running launch is stopped too.
    remarks = ["A quick run: the results were checked, but the times mean nothing."] if options.quick else []
    if HOROVOD in options.libraries:
        try:
            horovod_environment.ensure()
        except horovod_environment.Unavailable as reason:
            remarks.append(f"Horovod's column is missing: {reason}.")
            options.libraries.remove(HOROVOD)
    return remarks


def measure(
    suite: str,
    rows: Sequence[Row],
    calibrated: dict[str, dict[str, Any]],
    link: launch.Link | None,
    options: argparse.Namespace,
) -> tuple[list[Series], list[Failure]]:
    """A library that fails a row is not given that row again."""
    launches: dict[Any, list[Row]] = {}
    for row in rows:
        launches.setdefault((row.layout, row.workload.framework, row.workload.members), []).append(row)
    results: dict[tuple[str, str], list[Series]] = {}
    failures: dict[tuple[str, str], Failure] = {}
    for repeat in range(options.repeats):
        first = repeat % max(1, len(options.libraries))
        for (layout, framework, _), alike in launches.items():
            for library in options.libraries[first:] + options.libraries[:first]:
                own = [
                    row for row in alike if library in row.libraries and (row.name, library) not in failures
                ]
                if not own or library not in FRAMEWORKS[framework]:
                    continue
                start = time.monotonic()
                taken, failed = launch.run(library, suite, own, calibrated, link, options.quick)
                for series in taken:
                    results.setdefault((series.row, library), []).append(series)
                failures |= {(failure.row, library): failure for failure in failed}
                print(
                    f"[{repeat + 1}/{options.repeats}] {library}, {framework}, {layout.ranks} ranks, "
                    f"{len(own)} rows: {time.monotonic() - start:.0f} s",
                    *{failure.log: f"{remark(failure)}\n{failure.log}" for failure in failed}.values(),
                    sep="\n",
                    file=sys.stderr,
                )
    kept = [series for key, each in results.items() if key not in failures for series in each]
    return kept, list(failures.values())


def remark(failure: Failure) -> str:
    return f"{TITLES[failure.library]} FAILED on {failure.row}: {failure.reason}"


def machine(rows: Sequence[Row]) -> str:
    text = f"{_processor()}, {launch.CORES} cores, PyTorch {torch.__version__} (Horovod on its own 2.1)"
    if any(row.workload.framework == TENSORFLOW for row in rows):
        text += f", TensorFlow {_tensorflow_version()} (Horovod on 2.15)"
    return text


def _processor() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def _tensorflow_version() -> str:
    """Without importing it."""
    packages = importlib.metadata.packages_distributions().get(TENSORFLOW)
    return importlib.metadata.version(packages[0]) if packages else "missing"
