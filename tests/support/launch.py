"""Starting real ranks on this host, always under a timeout."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def launch(
    command: Sequence[object], timeout: float = 60, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Standard error is merged into `stdout`."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    arguments = list(map(str, command))
    with subprocess.Popen(
        arguments, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # Unlike a kill, this lets a launcher end its ranks.
            output, _ = process.communicate(timeout=20)
            raise AssertionError(f"still running after {timeout} s:\n{output}") from None
    return subprocess.CompletedProcess(arguments, process.returncode, output)


def ringrun(
    ranks: int, *python_arguments: object, timeout: float = 60, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    return launch([BIN / "ringrun", "-np", ranks, sys.executable, *python_arguments], timeout, env)


def run_script(
    ranks: int, source: str, timeout: float = 60, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """`source` runs after `import ringreduce as hvd` and `hvd.init()`."""
    prelude = "import os, sys, time\nimport numpy as np\nimport ringreduce as hvd\nhvd.init()\n"
    return ringrun(ranks, "-c", prelude + textwrap.dedent(source), timeout=timeout, env=env)


def run_checks(ranks: int, *pytest_arguments: object, timeout: float = 300) -> None:
    """Run pytest inside every rank. The first failure on any of them ends the job."""
    quiet = [
        "-q",
        "-x",
        "--tb=short",
        "--color=no",
        "-p",
        "no:cacheprovider",
        "-o",
        "python_files=check_*.py",
    ]
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    job = ringrun(ranks, "-m", "pytest", *quiet, *pytest_arguments, timeout=timeout, env=environment)
    assert job.returncode == 0, job.stdout
    assert len(re.findall(r"\b[1-9]\d* passed", job.stdout)) == ranks, job.stdout
