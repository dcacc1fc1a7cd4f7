"""Horovod does not build against a current PyTorch, so it runs from conda-forge's build, with its own MPI."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

VARIABLE = "BENCHMARKS_HOROVOD_ENV"
PACKAGES = ["horovod=0.28.1", "pytorch=2.1.*=cpu*", "tensorflow=2.15.*=cpu*", "numpy<2", "mpich", "mpi4py"]


class Unavailable(Exception):
    pass


def prefix() -> Path:
    return Path(os.environ.get(VARIABLE) or Path(__file__).parents[1] / "build" / "horovod-env").resolve()


def ensure() -> None:
    """Create the environment unless it is there."""
    if (prefix() / "bin" / "horovodrun").exists():
        return
    if not shutil.which("micromamba"):
        raise Unavailable(
            f"there is no Horovod in {prefix()}, and no micromamba on the PATH to install it with. "
            f"Install micromamba, or set {VARIABLE} to a conda environment with {' '.join(PACKAGES)}"
        )
    print(f"Installing Horovod in {prefix()}, once.", file=sys.stderr)
    command = [
        "micromamba",
        "create",
        "--yes",
        "--quiet",
        "-p",
        str(prefix()),
        "-c",
        "conda-forge",
        *PACKAGES,
    ]
    if status := subprocess.call(command, stdout=sys.stderr):
        raise Unavailable(f"micromamba could not create {prefix()} (exit status {status})")
