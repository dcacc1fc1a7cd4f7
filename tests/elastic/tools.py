"""Running worker.py under ringrun, following what it says, and hurting it."""

import contextlib
import json
import queue
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from tests.launcher.tools import RINGRUN

WORKER = str(Path(__file__).with_name("worker.py"))
TIMEOUT = 120


class Run:
    """On `cluster`'s launcher, or on this host."""

    def __init__(self, folder, *flags, cluster=None, framework="numpy"):
        self.folder, self.cluster, self.lines, self.events = folder, cluster, [], []
        (folder / "finish").unlink(missing_ok=True)
        command = [RINGRUN, *map(str, flags), sys.executable, WORKER, framework, str(folder)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = (cluster.popen if cluster else subprocess.Popen)(command, text=True, **pipes)
        self._news = queue.Queue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.end()

    @property
    def output(self):
        return "".join(line for line in self.lines if '{"step"' not in line)

    def _read(self):
        for line in self.process.stdout:
            self.lines.append(line)
            event = {"line": line}
            if match := re.fullmatch(r"\[\d+\] (\{.*\})\n", line):
                event |= json.loads(match[1])
            self.events.append(event)
            self._news.put(event)
        self._news.put(None)

    def until(self, wanted):
        """The next event that is wanted, or whose line has that text."""
        deadline = time.monotonic() + TIMEOUT
        with contextlib.suppress(queue.Empty):
            while event := self._news.get(timeout=max(0, deadline - time.monotonic())):
                if wanted in event["line"] if isinstance(wanted, str) else wanted(event):
                    return event
        raise AssertionError(f"{wanted} did not come:\n{self.output}")

    def until_step(self, step):
        if not any(event.get("step", 0) >= step for event in list(self.events)):
            self.until(lambda event: event.get("step", 0) >= step)

    def spring_trap(self):
        (self.folder / "trap").touch()
        return self.until(lambda event: "trapped" in event)

    def ranks(self):
        """The ranks that are alive, by number."""
        if self.cluster:
            processes = [each for host in self.cluster.hosts for each in self.cluster.processes(host)]
        else:
            processes = psutil.Process(self.process.pid).children(recursive=True)
        found = {}
        for process in processes:
            with contextlib.suppress(psutil.Error, KeyError):
                if process.cmdline()[1:2] == [WORKER]:
                    found[int(process.environ()["RINGREDUCE_RANK"])] = process
        return found

    def end(self):
        try:
            return self.process.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise AssertionError(f"it did not end:\n{self.output}") from None
        finally:
            self._reader.join(10)

    def finish(self):
        """Let it end, check what must always hold, and return the digest of its weights."""
        (self.folder / "finish").touch()
        assert self.end() == 0, self.output
        result = [event for event in self.events if "digests" in event][-1]
        assert len(set(result["digests"])) == 1, f"the replicas differ:\n{self.output}"
        assert {count for epoch in result["counts"] for count in epoch} == {1}, self.output
        return result["digests"][0]

    def starts(self):
        """For each launch that got as far as training, its first step and its size."""
        firsts = [event for event in self.events if "began" in event and event["line"].startswith("[0]")]
        return [(event["began"], event["size"]) for event in firsts]


def signal_all(processes, *actions):
    for action in actions:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, action)()


def kill_host(cluster, host):
    """As a power cut does: no process sees another go."""
    signal_all(cluster.processes(host), "suspend", "kill")
