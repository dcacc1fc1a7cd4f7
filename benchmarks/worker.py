"""One rank of one library's launch: `python -m benchmarks.worker FOLDER`.

Reads the job from the folder and leaves the samples there. Each series is warmed up, then sampled for its
row's seconds and at least its fewest times.
"""

from __future__ import annotations

import dataclasses
import gc
import json
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import libraries, rows
from benchmarks.names import Way
from benchmarks.sweep import cells
from benchmarks.team import Team
from benchmarks.workloads import Samples

JOB_FILE = "job.json"
SAMPLES_FILE = "samples.jsonl"  # A line for each row that is finished.
PULSE_FILE = "pulse"  # Touched before each sample.
ERROR_FILE = "error"

SUITES = {"one-host": rows.ONE_HOST, "cluster": rows.CLUSTER, "sweep": cells.CELLS}
WARM_UP_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class Job:
    library: str
    suite: str
    rows: dict[str, dict[str, Any]]  # Each row's name, and its workload's calibrated fields.
    ranks: int
    threads: int
    interface: str
    quick: bool

    @property
    def cluster(self) -> bool:
        return self.suite == "cluster"


@dataclasses.dataclass(frozen=True)
class Series:
    """One launch's samples of one way to do one row."""

    row: str
    library: str  # Or the way's own column.
    way: str
    samples: list[dict[str, float]]
    bytes_sent: float  # By the busiest host, over all samples.


def take(samples: Samples, team: Team, fewest: int, seconds: float) -> list[dict[str, float]]:
    taken = [next(samples)]  # The clock starts after the first, which may build a model.
    start = time.perf_counter()
    while len(taken) < fewest or team.largest(time.perf_counter() - start) < seconds:
        taken.append(next(samples))
    return taken


def measure(job: Job, row: rows.Row, way: Way, samples: Samples, team: Team) -> Series:
    counter = Path("/sys/class/net", job.interface, "statistics/tx_bytes")
    warm_up, fewest, seconds = (1, 1, 0.0) if job.quick else (row.warm_up, row.fewest, row.seconds)
    take(samples, team, warm_up, WARM_UP_SHARE * seconds)
    before = int(counter.read_text())
    taken = take(samples, team, fewest, seconds)
    column, name = way if isinstance(way, tuple) else (job.library, way)
    return Series(row.name, column, name, taken, team.largest(int(counter.read_text()) - before))


def with_pulse(samples: Samples, pulse: Path) -> Iterator[dict[str, float]]:
    while True:
        pulse.touch()
        yield next(samples)


def main(folder: Path) -> None:
    job = Job(**json.loads((folder / JOB_FILE).read_text()))
    chosen = [row for row in SUITES[job.suite] if row.name in job.rows]
    first = chosen[0].workload
    library = libraries.start(job.library, first.framework, first.members, job.threads, folder)
    team = Team()
    if team.size != job.ranks:
        raise RuntimeError(f"expected {job.ranks} ranks, but MPI sees {team.size}")
    gc.freeze()  # Else each collection below walks through the whole framework.
    for row in chosen:
        (folder / PULSE_FILE).touch()
        workload: Any = row.workload
        ways = dataclasses.replace(workload, **job.rows[row.name]).ways(library, team)
        results = []
        for way in list(ways):
            results.append(measure(job, row, way, with_pulse(ways.pop(way), folder / PULSE_FILE), team))
            gc.collect()  # Frees this way's model and hooks before the next is timed.
        if team.rank == 0:
            with (folder / SAMPLES_FILE).open("a") as file:
                file.write(json.dumps([dataclasses.asdict(series) for series in results]) + "\n")
        team.largest(0)  # So that the next row's failure cannot be taken for this one's.


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except Exception as error:  # Its peers may be waiting for this rank, so the launch has to be told.
        traceback.print_exc()
        with Path(sys.argv[1], ERROR_FILE).open("a") as report:
            report.write(" ".join(f"{type(error).__name__}: {error}".split())[:300] + "\n")
        sys.exit(1)
