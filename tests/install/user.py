"""Runs commands as a user who is not root, and whose shell knows nothing of the checkout."""

from __future__ import annotations

import os
import pwd
import re
import shlex
import subprocess
from pathlib import Path
from typing import Any

PATH = "/usr/local/bin:/usr/bin:/bin"
TIMEOUT = 1800  # Enough to download PyTorch.
# How this machine reaches its package indexes, and its compiler.
_INHERITED = re.compile(r"(PIP|UV|CONDA|SSL)_(?!PREFIX).*|.*_(PROXY|CA_BUNDLE)|CC|CXX|LANG", re.IGNORECASE)


class Failure(Exception):
    pass


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise Failure(problem)


def _identity() -> dict[str, Any]:
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def hand_over(*paths: Path) -> None:
    """Make the user the owner of what this process has made."""
    if identity := _identity():
        for path in paths:
            os.chown(path, identity["user"], identity["group"], follow_symlinks=False)


class Shell:
    """Each command and its output are added to `log`."""

    def __init__(self, cache: Path, folder: Path, log: Path) -> None:
        self.cache, self.folder, self.log = cache, folder, log
        self.variables = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        self.variables |= {
            "PATH": PATH,
            "HOME": str(cache / "home"),
            "UV_CACHE_DIR": str(cache / "uv"),
            "MAMBA_ROOT_PREFIX": str(cache / "mamba"),
            # Environments are made anew for each cell, and compiling PyTorch's modules takes long.
            "PYTHONPYCACHEPREFIX": str(cache / "bytecode"),
        }

    def __call__(self, *command: object, timeout: float = TIMEOUT, **variables: str) -> str:
        words = list(map(str, command))
        with self.log.open("a+", errors="replace") as log:
            print("$", *(f"{name}={value}" for name, value in variables.items()), shlex.join(words), file=log)
            log.flush()
            start = log.tell()
            with subprocess.Popen(
                words,
                cwd=self.folder,
                env=self.variables | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **_identity(),
            ) as process:
                try:
                    process.wait(timeout)
                except subprocess.TimeoutExpired:
                    process.terminate()  # Unlike a kill, this lets a launcher end its ranks.
                    raise Failure(f"still running after {timeout} s: {shlex.join(words)}") from None
            expect(process.returncode == 0, f"status {process.returncode}: {shlex.join(words)}")
            log.seek(start)
            return log.read()

    def succeeds(self, *command: object) -> bool:
        try:
            self(*command)
        except (Failure, OSError):
            return False
        return True
