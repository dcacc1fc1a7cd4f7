"""The files through which an agent learns about the processes on its host."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from ringreduce.launcher.channel import Message


def scratch_parent() -> str | None:
    """A socket's path must be short, and mpiexec must be able to run a script there without quoting it."""
    for folder in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"):
        plain = re.fullmatch(r"[\w./+-]{1,70}", folder, re.ASCII)
        if plain and os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
            return folder
    return None


def proc_strings(pid: int, name: str) -> list[str]:
    return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).split("\0")[:-1]


def read_verdict(file: Path) -> Message | None:
    """Whom a rank's watchdog blamed, if that is why it ended."""
    with contextlib.suppress(OSError, ValueError):
        verdict: Message = json.loads(file.read_bytes())
        return verdict
    return None


def shebang(program: str, path: str | None) -> str | None:
    """The #! line of a script. Linux reports a missing interpreter as if the script were missing."""
    with contextlib.suppress(OSError), open(shutil.which(program, path=path) or "", "rb") as file:
        if (line := file.readline(256)).startswith(b"#!"):
            return os.fsdecode(line.removesuffix(b"\n"))
    return None


class InitPipe:
    """Ranks write `enters RANK` and `leaves RANK` to it, around MPI_Init."""

    def __init__(self, path: str, tell: Callable[..., None]) -> None:
        os.mkfifo(path, 0o600)
        self.path, self._tell = path, tell
        self._descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # With a writer, it never ends.
        asyncio.get_running_loop().add_reader(self._descriptor, self.catch_up)

    def catch_up(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for event, rank in re.findall(rb"(enters|leaves) (\d+)\n", os.read(self._descriptor, 1 << 20)):
                self._tell("init", rank=int(rank), waiting=event == b"enters")

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)
