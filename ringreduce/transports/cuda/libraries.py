"""Imports CuPy and NCCL, or says how to install them."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from ringreduce.errors import RingreduceError


def load_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise _missing("CuPy") from error


def load_nccl() -> Any:
    nccl = importlib.import_module("cupy.cuda.nccl")
    if not nccl.available:
        raise _missing("NCCL")
    return nccl


def _missing(library: str) -> RingreduceError:
    if "cupy" in sys.modules and library != "CuPy":
        major = str(sys.modules["cupy"].cuda.runtime.runtimeGetVersion() // 1000)
    else:
        torch_version = getattr(sys.modules.get("torch"), "version", None)
        major = (getattr(torch_version, "cuda", None) or "13").partition(".")[0]
    return RingreduceError(
        f"CUDA tensors need {library}, which cannot be imported. "
        f"Run: pip install cupy-cuda{major}x nvidia-nccl-cu{major}"
    )
