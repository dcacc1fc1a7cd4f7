"""What this installation can do, in Horovod's terms. Nothing is built against a framework or a GPU."""

from __future__ import annotations

import importlib
from typing import Any


def _cupy(module: str) -> Any:
    try:
        return importlib.import_module(f"cupy.{module}")
    except ImportError:
        return None


def _yes(verbose: bool = False) -> bool:
    return True


def _no(verbose: bool = False) -> bool:
    return False


mpi_built = mpi_enabled = _yes
mpi_threads_supported = _yes  # init() refuses an MPI without them.
gloo_built = gloo_enabled = ddl_built = ccl_built = rocm_built = _no


def cuda_built(verbose: bool = False) -> bool:
    """Whether CuPy, through which GPUs are reached, is installed."""
    return _cupy("cuda") is not None


def nccl_built(verbose: bool = False) -> int:
    """NCCL's version number, or 0 without it."""
    nccl = _cupy("cuda.nccl")
    return int(nccl.get_version()) if nccl and getattr(nccl, "available", False) else 0
