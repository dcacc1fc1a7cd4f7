"""Running ringrun as a user does, and reading what it prints."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

BIN = Path(sys.executable).parent
RINGRUN = str(BIN / "ringrun")
MPICH = Path(sys.prefix, "mpich")  # pip install --no-deps --ignore-installed --prefix .venv/mpich mpich
needs_mpich = pytest.mark.skipif(not (MPICH / "bin/mpiexec").exists(), reason=f"no MPICH in {MPICH}")

_PRELUDE = """\
import json, os, signal, socket, sys, time
def report(value):
    os.write(1, (json.dumps(value) + "\\n").encode())
def start():
    from ringreduce import mpi, settings
    return mpi.start(settings.load())
def finish():
    sys.modules["mpi4py.MPI"].Finalize()
"""

# Every rank reports where it is and what the ranks add up to.
CENSUS = """
world = start()
vendor, total = sys.modules["mpi4py.MPI"].get_vendor()[0], world.allreduce(world.rank + 1)
report({"rank": world.rank, "host": socket.gethostname(), "sum": total, "mpi": vendor})
finish()
"""

# Every rank starts a daemon of its own, says so, and then waits for ever.
LINGER = """
import subprocess
world = start()
subprocess.call("setsid sleep 300 >/dev/null 2>&1 &", shell=True)
world.barrier()
report("up")
time.sleep(300)
"""


def python(code):
    """The command that runs `code`, with the prelude's helpers."""
    return [sys.executable, "-c", _PRELUDE + textwrap.dedent(code)]


def run(command, env=None, **options):
    options = {"text": True, **options}
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    return subprocess.run(
        command, capture_output=True, timeout=60, env={**os.environ, **(env or {})}, **options
    )


def ringrun(*arguments, **options):
    return run([RINGRUN, *arguments], **options)


def reports(done):
    """What the ranks of a successful job passed to report(), in rank order."""
    assert done.returncode == 0, done.stderr
    lines = sorted(
        (int(rank), text) for rank, text in re.findall(r"^\[(\d+)\] (.*)$", done.stdout, re.MULTILINE)
    )
    return [json.loads(text) for _, text in lines]


def unlabelled_reports(done):
    assert done.returncode == 0, done.stderr
    return sorted(map(json.loads, done.stdout.splitlines()), key=lambda report: report["rank"])


def alive(processes, except_names=()):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != "zombie" and process.name() not in except_names:
                found.append(process.cmdline())
    return found


def assert_empties(look, within=10):
    deadline = time.monotonic() + within
    while (left := look()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left, left


def read_until(stream, is_complete, timeout=60):
    text, deadline = "", time.monotonic() + timeout
    while not is_complete(text):
        assert select.select([stream], [], [], max(0, deadline - time.monotonic()))[0], text
        more = os.read(stream.fileno(), 4096)
        assert more, text
        text += more.decode()
    return text


def await_lines(stream, count):
    return read_until(stream, lambda text: text.count("\n") >= count)
