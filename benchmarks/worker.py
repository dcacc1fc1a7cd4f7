"""One rank of one library's launch: `python -m benchmarks.worker FOLDER`.

Reads the job from the folder and leaves the samples there. Each series is warmed up, then sampled for its
row's seconds and at least five times.
"""

from __future__ import annotations

import dataclasses
import gc
import json
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import libraries, rows
from benchmarks.team import Team
from benchmarks.workloads import Samples

JOB_FILE, SAMPLES_FILE = "job.json", "samples.json"

WARM_UP_SAMPLES = 2  # DDP lays out its buckets again on the second step.
WARM_UP_SHARE = 0.2
FEWEST_SAMPLES = 5


@dataclasses.dataclass(frozen=True)
class Job:
    library: str
    cluster: bool
    rows: dict[str, dict[str, Any]]  # Each row's name, and its workload's calibrated fields.
    ranks: int
    threads: int
    interface: str
    quick: bool


@dataclasses.dataclass(frozen=True)
class Series:
    """One launch's samples of one way to do one row."""

    row: str
    library: str
    way: str
    samples: list[dict[str, float]]
    bytes_sent: float  # By the busiest host, over all samples.


def take(samples: Samples, team: Team, fewest: int, seconds: float) -> list[dict[str, float]]:
    taken = [next(samples)]  # The clock starts after the first, which may build a model.
    start = time.perf_counter()
    while len(taken) < fewest or team.largest(time.perf_counter() - start) < seconds:
        taken.append(next(samples))
    return taken


def measure(job: Job, row: rows.Row, way: str, samples: Samples, team: Team) -> Series:
    counter = Path("/sys/class/net", job.interface, "statistics/tx_bytes")
    fewest, seconds = (2, 0.0) if job.quick else (FEWEST_SAMPLES, row.seconds)
    take(samples, team, 1 if job.quick else WARM_UP_SAMPLES, WARM_UP_SHARE * seconds)
    before = int(counter.read_text())
    taken = take(samples, team, fewest, seconds)
    return Series(row.name, job.library, way, taken, team.largest(int(counter.read_text()) - before))


def main(folder: Path) -> None:
    job = Job(**json.loads((folder / JOB_FILE).read_text()))
    chosen = [row for row in (rows.CLUSTER if job.cluster else rows.ONE_HOST) if row.name in job.rows]
    library = libraries.start(job.library, chosen[0].workload.framework, job.threads, folder)
    team = Team()
    if team.size != job.ranks:
        raise RuntimeError(f"expected {job.ranks} ranks, but MPI sees {team.size}")
    results = []
    for row in chosen:
        workload: Any = row.workload
        ways = dataclasses.replace(workload, **job.rows[row.name]).ways(library, team)
        for way in list(ways):
            results.append(measure(job, row, way, ways.pop(way), team))
            gc.collect()  # Frees this way's model and hooks before the next is timed.
    if team.rank == 0:
        (folder / SAMPLES_FILE).write_text(json.dumps([dataclasses.asdict(series) for series in results]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
