"""The course of one examination, in a job's ranks or in a process by itself."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ringreduce import mpi, settings
from ringreduce.diagnostics.doctor import finding, trials
from ringreduce.diagnostics.doctor.finding import Finding, Level
from ringreduce.diagnostics.doctor.host import Host, examine
from ringreduce.diagnostics.doctor.judge import judge
from ringreduce.errors import RingreduceError, name_hosts, name_ranks
from ringreduce.mpi import launchers
from ringreduce.timeline.clock import Offset
from ringreduce.transports.topology import Place, Topology

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_RANK_0_FIRST = 5.0  # Seconds that a rank in trouble holds still, because its exit ends rank 0 too.
_MOST_CHECKS = 10  # In a job, each with a deadline of its own.
_READINGS = 8  # Of rank 0's clock.
_NETWORK_CURE = (
    "Start with ringrun, which tests the networks first, and see that every host is alive and has the same "
    "MPI. On a slow cluster, raise --timeout."
)


class Examination:
    def __init__(self, as_json: bool, output: Path | None, timeout: float) -> None:
        self._as_json, self._output, self._timeout = as_json, output, timeout
        self._settings = settings.load()
        self._launcher = launchers.detect(os.environ)
        self._rank = (self._launcher and self._launcher.rank) or 0
        self._hosts: list[Host] = []
        self._trials: list[trials.Trial] = []
        self._troubles: list[Finding] = []
        self._concluding = threading.Lock()

    def run(self) -> int:
        """The exit status, which is 1 on rank 0 if anything is an error."""
        self._hosts = [examine(self._timeout)]
        if self._launcher is not None and self._launcher.size != 1:
            self._as_rank()
        elif self._hosts[0].mpi:
            self._through_own_job()
        return self._conclude()

    def _as_rank(self) -> None:
        # A rank may be a whole deadline late, if one of its probes hung.
        with self._deadline("MPI's start", 2 * self._timeout):
            world = mpi.start(self._settings)
            if world is None:
                raise RingreduceError("this process is the child of a rank, and no rank itself.")
            self._rank = world.rank
        with self._deadline("comparing the hosts", self._timeout):
            self._compare(world)
        for trial in trials.plan(self._hosts):
            self._trials.append(trial)
            with self._deadline(str(trial), self._timeout, trial):
                trials.run(trial)
                problems = world.allgather(trial.problem)
            if any(problems):
                # Other ranks fail only because the first has left.
                cause = min(filter(None, problems), key=lambda text: "has exited" in text)
                ranks = [rank for rank, text in enumerate(problems) if text == cause]
                trial.problem = f"on {name_ranks(ranks)}: {cause}"
        from mpi4py import MPI

        with self._deadline("MPI's end", self._timeout):
            MPI.Finalize()

    def _compare(self, world: Intracomm) -> None:
        topology = Topology(world.allgather(Place.here(self._settings.host_id).host), world.rank)
        (own,), leaders = self._hosts, topology.lane(0)
        own.ranks = topology.local_ranks
        own.name += f"/{self._settings.host_id}" * bool(self._settings.host_id)
        if world.rank == 0:
            for leader in leaders[1:]:
                for _ in range(_READINGS):
                    world.recv(source=leader)
                    world.send(time.time_ns(), leader)
            own.clock_skew = 0
        elif world.rank in leaders:
            offset = Offset()
            for _ in range(_READINGS):
                asked = time.time_ns()
                offset.add(asked, world.sendrecv(None, 0, source=0), time.time_ns())
            own.clock_skew = -offset.value / 1e9
        self._hosts = list(filter(None, world.allgather(own if world.rank in leaders else None)))

    def _through_own_job(self) -> None:
        """The transports need ranks, and starting some tests the launcher and MPI as well."""
        ranks, seconds = max(2, self._hosts[0].usable_gpus), _MOST_CHECKS * self._timeout
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "results.json")
            # A scheduler's hosts are not this examination's.
            command = [sys.executable, "-m", "ringreduce.launcher", "-H", f"localhost:{ranks}"]
            command += [sys.executable, "-m", "ringreduce", "doctor", "--json", "--output", str(results)]
            with subprocess.Popen(
                [*command, "--timeout", str(self._timeout)],
                env=launchers.without_identity(os.environ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            ) as job:
                try:
                    said = job.communicate(timeout=seconds)[0]
                except subprocess.TimeoutExpired:
                    job.terminate()  # ringrun then ends its ranks.
                    said = f"It was still running after {seconds:g} s."
            if not results.exists():
                text = "\n".join([f"a job of {ranks} ranks failed:", *said.splitlines()[-8:]])
                cure = "Run `ringrun -np 2 --verbose ringreduce doctor` to see all that it says."
                self._troubles.append(finding.error("launcher", text, cure))
                return
            found = json.loads(results.read_text())
        self._trials = [trials.Trial(**each) for each in found["trials"]]
        self._troubles += [
            finding.error(each["topic"], each["text"], each["cure"])
            for each in found["findings"]
            if each["topic"] == "launcher" and each["level"] == Level.ERROR
        ]

    @contextlib.contextmanager
    def _deadline(self, step: str, seconds: float, trial: trials.Trial | None = None) -> Iterator[None]:
        """A call that is stuck in MPI or NCCL cannot be left, so the report comes early and the job ends."""

        def give_up(problem: str) -> NoReturn:
            if trial is None:
                self._troubles.append(finding.error("launcher", f"{step}: {problem}", _NETWORK_CURE))
            else:
                trial.problem = problem
            try:
                time.sleep(_RANK_0_FIRST if self._rank else 0)
                self._rank = 0  # If that one has not ended the job by now, it cannot speak.
                self._conclude()
            finally:
                os._exit(1)

        timer = threading.Timer(seconds, give_up, [f"no result in {seconds:g} s, so the checks end here."])
        timer.daemon = True
        timer.start()
        try:
            yield
        except Exception as problem:
            timer.cancel()
            give_up(str(problem))
        finally:
            timer.cancel()

    def _conclude(self) -> int:
        self._concluding.acquire()  # For good: there is one report, and whoever gives it ends the process.
        if self._rank:
            return 0
        findings = [*judge(self._hosts), *self._start(), *self._troubles]
        findings += [trial.finding() for trial in self._trials]
        healthy = all(each.level is not Level.ERROR for each in findings)
        if self._as_json:
            parts: dict[str, list[Any]] = {"findings": findings, "hosts": self._hosts, "trials": self._trials}
            text = json.dumps(
                {"ok": healthy, **{key: list(map(asdict, each)) for key, each in parts.items()}}
            )
        else:
            text = "\n".join(finding.lines(findings, len(self._hosts)))
        try:
            if self._output:
                self._output.write_text(f"{text}\n", encoding="utf-8")
            else:
                print(text, flush=True)
        except OSError as error:
            raise RingreduceError(f"cannot write the report: {error}. Give --output another file.") from None
        return 0 if healthy else 1

    def _start(self) -> Iterator[Finding]:
        ranks = sum(len(host.ranks) for host in self._hosts)
        if self._launcher is None:
            yield finding.fine("launcher", "none; to examine a cluster: ringrun -H HOSTS ringreduce doctor")
        elif not ranks:
            yield finding.fine("launcher", self._launcher.name)
        else:
            from mpi4py import MPI

            vendor, version = MPI.get_vendor()
            where = name_hosts(host.name for host in self._hosts)
            library = f"{vendor} {'.'.join(map(str, version))}"
            yield finding.fine("launcher", f"{self._launcher.name}: {ranks} ranks of {library} on {where}")
