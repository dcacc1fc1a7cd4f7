"""An agent's processes: starting them, learning how they ended, and leaving none behind."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_prctl = ctypes.CDLL(None).prctl


def end_with_parent() -> None:
    """For Popen's preexec_fn: the child gets SIGTERM even if its parent gets SIGKILL."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)


def rename_process(name: bytes) -> None:
    _prctl(_PR_SET_NAME, name, 0, 0, 0)


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[bytes]
    ended: asyncio.Future[int]

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def is_stopped(self) -> bool:
        """By a signal, and not by a debugger."""
        with contextlib.suppress(OSError), open(f"/proc/{self.process.pid}/stat", "rb") as file:
            return not self.ended.done() and file.read().rpartition(b") ")[2].startswith(b"T")
        return False


class Children:
    def __init__(self) -> None:
        # Orphans come to us and not to init, so that even a process that daemonises stays in sight.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._running: dict[int, Child] = {}
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(self, command: Sequence[str], **options: Any) -> Child:
        """Start `command` in a process group of its own; `options` are Popen's."""
        process = subprocess.Popen(command, start_new_session=True, **options)
        child = self._running[process.pid] = Child(process, asyncio.get_running_loop().create_future())
        return child

    def _reap(self) -> bool:
        """Collect the children that have ended, and say whether any is left."""
        try:
            while (result := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._running.pop(result[0], None):
                    child.process.returncode = os.waitstatus_to_exitcode(result[1])
                    child.ended.set_result(child.process.returncode)
        except ChildProcessError:
            return False
        return True

    async def kill_all(self) -> None:
        """Kill every descendant. A process that is stuck in a driver is given up on after two seconds."""
        for attempt in range(200):
            if not self._reap():
                return
            if attempt:  # Usually all are dying already, and the search is not needed.
                import psutil

                for process in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
            await asyncio.sleep(0.01)
