"""Imports CuPy and NCCL, or says how to install them.

Our uses of CuPy's driver module and of its raw status codes are all here. tests/gpu/test_cupy.py guards them.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

from ringreduce.errors import RingreduceError

_OLDEST_CUPY = 14  # Before it, NCCL's unique id is not bytes.
NOT_READY = 600  # cudaErrorNotReady, for which CuPy has no name.


def load_cupy() -> Any:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise _missing("CuPy") from error
    if int(cupy.__version__.partition(".")[0]) < _OLDEST_CUPY:
        raise RingreduceError(
            f"CUDA tensors need CuPy {_OLDEST_CUPY} or later, not {cupy.__version__}. "
            f"Run: pip install --upgrade cupy-cuda{_cuda_of(cupy)}x"
        )
    return cupy


def load_nccl() -> Any:
    nccl = importlib.import_module("cupy.cuda.nccl")
    if not nccl.available:
        raise _missing("NCCL")
    return nccl


def has_context(cupy: Any) -> bool:
    """Whether this thread has chosen a device. The runtime's API cannot tell that from device 0."""
    return bool(cupy.cuda.driver.ctxGetCurrent())


def is_pending(event: Any) -> bool:
    """After a fault on the device this is false, and so for ever is `event.done`."""
    return bool(load_cupy().cuda.runtime.eventQuery(event.ptr) == NOT_READY)


def _cuda_of(cupy: Any) -> str:
    return str(cupy.cuda.runtime.runtimeGetVersion() // 1000)


def _missing(library: str) -> RingreduceError:
    if "cupy" in sys.modules and library != "CuPy":
        major = _cuda_of(sys.modules["cupy"])
    else:
        torch_version = getattr(sys.modules.get("torch"), "version", None)
        major = (getattr(torch_version, "cuda", None) or "13").partition(".")[0]
    return RingreduceError(
        f"CUDA tensors need {library}, which cannot be imported. "
        f"Run: pip install cupy-cuda{major}x nvidia-nccl-cu{major}"
    )
