"""A job that can be watched and disturbed while it runs, and that must leave nothing behind."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import uuid
from pathlib import Path

import psutil

from tests.launcher.tools import MPICH, alive, assert_empties
from tests.support.launch import BIN, ROOT

REPORT = "ringreduce watchdog: "
LAUNCHERS = {
    "ringrun": [BIN / "ringrun"],
    "mpirun": [BIN / "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
    "mpich": [MPICH / "bin/mpiexec"],
}

_PRELUDE = """\
import ctypes, os, signal, sys, threading, time
import numpy as np
import ringreduce as hvd
hvd.init()
rank = hvd.rank()
def say(*words): os.write(1, (" ".join(map(str, words)) + "\\n").encode())
say("rank", rank, "is process", os.getpid())
hvd.barrier()
"""


def seconds(warning=None, shutdown=None, silence=None):
    """Shorter deadlines. A deadlock is declared after a third of `warning`."""
    names = {"STALL_CHECK_TIME": warning, "STALL_SHUTDOWN_TIME": shutdown, "SILENCE": silence}
    return {f"RINGREDUCE_{name}_SECONDS": str(value) for name, value in names.items() if value is not None}


class Job:
    """Use it in a `with` block. `start` is like Popen, with `env` added to this process's."""

    def __init__(self, launcher, arguments, env=None, start=None):
        self._folder = tempfile.TemporaryDirectory()
        self._tag = uuid.uuid4().hex
        self.folder = Path(self._folder.name)
        self._verdict = self.folder / "verdict"
        self._source = ""
        if isinstance(arguments, str):
            self._source = _PRELUDE + textwrap.dedent(arguments)
            arguments = [script := self.folder / "train.py"]
            script.write_text(self._source)
        env = {
            "PYTHONPATH": str(ROOT),
            "JOB_TAG": self._tag,
            "RINGRUN_VERDICT": str(self._verdict),
            **(env or {}),
        }
        if start is None:
            start, env = subprocess.Popen, {**os.environ, **env}
            if Path(launcher[0]).name != "ringrun":  # Open MPI leaves its own files after an abort.
                env |= {"OMPI_MCA_btl_sm_backing_directory": self._folder.name, "TMPDIR": self._folder.name}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [*map(str, launcher), sys.executable, *map(str, arguments)]
        self.process = start(command, env=env, text=True, **pipes)
        self.output = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @classmethod
    def of(cls, ranks, arguments, env=None, launcher="ringrun"):
        """`arguments` are Python's, or else a script that runs after init()."""
        return cls([*LAUNCHERS[launcher], "-np", ranks], arguments, env)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                assert_empties(lambda: alive(self.processes()))
                assert not [name for name in os.listdir("/dev/shm") if "ringreduce" in name]
        finally:
            if self.process.poll() is None:
                self.process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(10)
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._folder.cleanup()

    def _read(self):
        for line in self.process.stdout:
            self.output += re.sub(r"^\[\d+\] ", "", line)

    def processes(self):
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if f"JOB_TAG={self._tag}".encode() in Path(f"/proc/{pid}/environ").read_bytes():
                    found.append(psutil.Process(pid))
        return found

    def wardens(self):
        return [each for each in self.processes() if "watchdog.warden" in str(alive([each]))]

    def expect(self, pattern, timeout=60):
        deadline = time.monotonic() + timeout
        while True:
            more = self._reader.is_alive()
            if match := re.search(pattern, self.output):
                return match
            assert more and time.monotonic() < deadline, f"no {pattern!r} in:\n{self.output}"
            time.sleep(0.01)

    def pid(self, rank):
        return int(self.expect(rf"rank {rank} is process (\d+)\n")[1])

    def wait(self, timeout=60):
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s:\n{self.output}") from None
        self._reader.join(10)
        return self.process.returncode

    def reports(self):
        return self.output.split(REPORT)[1:]

    def verdict(self):
        return json.loads(self._verdict.read_text()) if self._verdict.exists() else None

    def line(self, text):
        """The number of the script's line that has this text."""
        (number,) = (n for n, line in enumerate(self._source.splitlines(), 1) if text in line)
        return number
