"""Starts one library's ranks, on this machine or on namespace hosts, and collects their samples.

ringreduce is started by `ringrun`, with no settings. Horovod and gloo have their defaults and are told which
interface to use. Open MPI gets what was found to make it fastest. With more ranks than cores, both it and
Horovod's MPICH are told to yield while they wait. All get the same number of threads.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import horovod_environment
from benchmarks.names import HOROVOD, MPI4PY, OURS
from benchmarks.rows import Layout, Row
from benchmarks.worker import ERROR_FILE, JOB_FILE, PULSE_FILE, SAMPLES_FILE, Job, Series
from tests.support import hosts

ROOT = Path(__file__).parents[1]
CORES = len(os.sched_getaffinity(0))
START_SECONDS = 120  # For the imports of all ranks.
POLL_SECONDS = 0.25
QUICK_PATIENCE = 4


class Link(NamedTuple):
    title: str
    rate: str | None = None
    delay_ms: float = 0
    has_targets: bool = False


LINKS = {
    "1gbit": Link("1 Gbit/s links", "1gbit", has_targets=True),
    "unshaped": Link("unshaped links"),
    "delay": Link("1 Gbit/s links, 1 ms each way", "1gbit", delay_ms=1),
}


@dataclasses.dataclass(frozen=True)
class Failure:
    row: str
    library: str
    reason: str
    log: str


def threads_per_rank(layout: Layout) -> int:
    return max(1, CORES // layout.ranks)


def thread_settings(layout: Layout) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads_per_rank(layout)))


def run(
    library: str,
    suite: str,
    rows: Sequence[Row],
    calibrated: dict[str, dict[str, Any]],
    link: Link | None,
    quick: bool,
) -> tuple[list[Series], list[Failure]]:
    """One launch, on this machine if there is no `link`. After a row that fails, another for the rest."""
    layout, interface = rows[0].layout, hosts.INTERFACE if link else "lo"
    results: list[Series] = []
    failures: list[Failure] = []
    while rows:
        fields = {row.name: calibrated.get(row.name, {}) for row in rows}
        job = Job(library, suite, fields, layout.ranks, threads_per_rank(layout), interface, quick)
        with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w+") as log:
            folder = Path(name)
            (folder / JOB_FILE).write_text(json.dumps(dataclasses.asdict(job)))
            worker = ["-m", "benchmarks.worker", name]
            with _started(job, worker, layout, link, stdout=log, stderr=log, cwd=ROOT) as process:
                reason = _watch(process, folder, rows, QUICK_PATIENCE if quick else 1)
            finished = [json.loads(line) for line in _read(folder / SAMPLES_FILE).splitlines()]
            results += [Series(**series) for line in finished for series in line]
            rows = rows[len(finished) :]
            lost = 1 if (folder / PULSE_FILE).exists() else len(rows)  # It could not even start.
            log.seek(0)
            tail = "".join(log.readlines()[-40:])
            failures += [Failure(row.name, library, reason, tail) for row in rows[:lost]]
            rows = rows[lost:]
    return results, failures


def _watch(process: subprocess.Popen[Any], folder: Path, rows: Sequence[Row], slack: float) -> str:
    """Wait until the launch ends, has a rank that raised, or hangs. Returns which."""
    started, pulse = time.time(), folder / PULSE_FILE
    while process.poll() is None and not _read(folder / ERROR_FILE):
        time.sleep(POLL_SECONDS)
        current = rows[min(_read(folder / SAMPLES_FILE).count("\n"), len(rows) - 1)]
        since, limit = (
            (pulse.stat().st_mtime, current.patience) if pulse.exists() else (started, START_SECONDS)
        )
        if time.time() - since > slack * limit:
            return f"hung for {slack * limit:g} s"
    return _read(folder / ERROR_FILE).partition("\n")[0] or f"exit status {process.returncode}"


def _read(path: Path) -> str:
    return path.read_text() if path.exists() else ""


@contextlib.contextmanager
def _started(
    job: Job, worker: list[str], layout: Layout, link: Link | None, **options: Any
) -> Iterator[subprocess.Popen[Any]]:
    env = thread_settings(layout)
    if link:
        with hosts.Cluster(layout.hosts, rate=link.rate, delay_ms=link.delay_ms) as cluster:
            slots = ",".join(f"{host}:{layout.ranks_per_host}" for host in cluster.hosts)
            yield cluster.popen([*_python_on_ranks(job, slots), *worker], env=env, **options)
    else:
        options |= {"env": {**os.environ, **env}, "stdin": subprocess.DEVNULL, "start_new_session": True}
        with subprocess.Popen([*_python_on_ranks(job, None), *worker], **options) as launcher:
            try:
                yield launcher
            finally:
                stop(launcher)


def stop(launcher: subprocess.Popen[Any]) -> None:
    launcher.terminate()  # Lets it end its ranks, which have process groups of their own.
    try:
        launcher.wait(10)
    except subprocess.TimeoutExpired:
        os.killpg(launcher.pid, signal.SIGKILL)


def _python_on_ranks(job: Job, slots: str | None) -> list[str]:
    if job.library == HOROVOD:
        programs = horovod_environment.prefix() / "bin"
        return [str(programs / "mpiexec"), *_mpich_flags(job, slots), str(programs / "python")]
    where = ["-np", str(job.ranks), *(["-H", slots] if slots else [])]
    programs = Path(sys.executable).parent
    if job.library == OURS:
        return [str(programs / "ringrun"), *where, sys.executable]
    return [str(programs / "mpirun"), *where, *_open_mpi_flags(job), sys.executable]


def _crowded(job: Job) -> bool:
    return job.ranks > CORES or job.quick  # A quick run may share the machine.


def _mpich_flags(job: Job, slots: str | None) -> list[str]:
    flags = ["-np", str(job.ranks), "-genv", "UCX_NET_DEVICES", job.interface]
    if slots:
        flags += ["-launcher", "ssh", "-launcher-exec", "ssh", "-hosts", slots]
    if _crowded(job):  # Else ranks spin on the cores that their peers need, and we would beat only that.
        flags += ["-genv", "MPIR_CVAR_ENABLE_HEAVY_YIELD", "1"]
    return flags


def _open_mpi_flags(job: Job) -> list[str]:
    """For bare mpi4py, and for the libraries whose ranks mpirun only starts and lines up."""
    crowded = _crowded(job)
    settings = {"pml": "ob1", "btl": "self,sm", "mpi_yield_when_idle": str(int(crowded))}
    if job.cluster:
        settings["btl"] += ",tcp"
        settings["btl_tcp_if_include"] = job.interface
        settings["btl_tcp_flags"] = "send,inplace,need-ack,need-csum"  # Else allreduce gets half the wire.
        settings["coll"] = "^han"  # Three times slower at two ranks per host.
    flags = ["--allow-run-as-root", "--oversubscribe", "-x", "OMP_NUM_THREADS", "-x", "MKL_NUM_THREADS"]
    flags += ["-x", f"GLOO_SOCKET_IFNAME={job.interface}"]
    # Pinning suits bare MPI. It would starve gloo's threads, and every namespace host would pick core 0.
    if job.library != MPI4PY or job.cluster or crowded or job.threads > 1:
        flags += ["--bind-to", "none"]
    return flags + [word for setting in settings.items() for word in ("--mca", *setting)]
