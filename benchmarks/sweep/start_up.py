"""From the launcher's start to the end of the first step.

Most of that is importing PyTorch, and Horovod's is another one. So what counts is the time added to that of
as many copies of the script that are started directly and train alone.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import horovod_environment, launch
from benchmarks.launch import Failure
from benchmarks.names import GLOO, HOROVOD, OURS
from benchmarks.rows import Row
from benchmarks.worker import Series

SCRIPT = str(Path(__file__).with_name("first_step.py"))


def measure(row: Row, libraries: Sequence[str], repeats: int) -> tuple[list[Series], list[Failure]]:
    ranks = str(row.layout.ranks)
    launchers = {
        OURS: {"ringrun": ["-np", ranks, "python"]},
        HOROVOD: {
            "horovodrun": ["-np", ranks, "python"],
            "mpiexec": ["-np", ranks, "-genv", "UCX_NET_DEVICES", "lo", "python"],
        },
        GLOO: {"torchrun": ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]},
    }
    results, failures = [], []
    for _ in range(repeats):
        plain: dict[Path, float] = {}
        for library in [each for each in libraries if each in launchers]:
            programs = (
                horovod_environment.prefix() / "bin" if library == HOROVOD else Path(sys.executable).parent
            )
            for launcher, arguments in launchers[library].items():
                try:
                    if programs not in plain:
                        plain[programs] = _seconds(
                            [["python", SCRIPT, "none"]] * int(ranks), programs, row, 1
                        )
                    command = [launcher, *arguments, SCRIPT, library]
                    whole = _seconds([command], programs, row, (row.layout.ranks + 1) / 2)
                except (RuntimeError, subprocess.TimeoutExpired) as error:
                    reason, _, log = str(error).partition("\n")
                    failures.append(Failure(row.name, library, f"{launcher}: {reason}", log))
                    continue
                sample = {"seconds": whole - plain[programs], "plain": plain[programs]}
                results.append(Series(row.name, library, launcher, [sample], 0))
    return results, failures


def _seconds(commands: Sequence[list[str]], programs: Path, row: Row, weight: float) -> float:
    env = {**os.environ, **launch.thread_settings(row.layout), "GLOO_SOCKET_IFNAME": "lo"}
    env["PATH"] = f"{programs}{os.pathsep}{env['PATH']}"
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        log = stack.enter_context(Path(folder, "log").open("w+"))
        options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
        start = time.monotonic()
        processes = [subprocess.Popen([*command, folder], env=env, **options) for command in commands]
        for process in processes:
            stack.callback(launch.stop, process)
        statuses = [process.wait(row.patience) for process in processes]
        ends = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
        if [found for _, found in ends] != [weight] * row.layout.ranks:
            log.seek(0)
            raise RuntimeError(
                f"exit status {statuses}, and not the weight {weight} on all ranks\n{log.read()}"
            )
    return max(end for end, _ in ends) - start
