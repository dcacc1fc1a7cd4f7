"""The real CuPy has what we take from it. `make test-gpu` runs these, but they need no device."""

import re
from functools import reduce

import pytest

from ringreduce.transports.cuda import libraries
from tests.support.launch import ROOT

pytestmark = pytest.mark.gpu

FOLDER = ROOT / "ringreduce/transports/cuda"


def missing(owner, pattern):
    """Among the names that the pattern finds in our source."""
    names = {name for path in FOLDER.glob("*.py") for name in re.findall(pattern, path.read_text())}
    assert names
    return {
        name for name in names if reduce(lambda o, n: getattr(o, n, None), name.split("."), owner) is None
    }


def test_the_names_of_cuda():
    cupy = libraries.load_cupy()
    assert not missing(cupy.cuda, r"cupy(?:\(\))?\.cuda\.((?!nccl)[\w.]*\w)")
    assert not missing(cupy.cuda.runtime, r"runtime\.(\w+)")
    assert "cudaErrorNotReady" in str(cupy.cuda.runtime.CUDARuntimeError(libraries.NOT_READY))


def test_the_names_of_nccl():
    nccl = libraries.load_nccl()
    assert not missing(nccl, r"nccl(?:\(\))?\.(\w+)")
    assert not missing(nccl.NcclCommunicator, r"self\._communicator\.(\w+)")
    for name in "check_async_error", "abort", "destroy":
        assert callable(getattr(nccl.NcclCommunicator, name))
    elements = "INT8 UINT8 INT32 UINT32 INT64 UINT64 FLOAT16 BFLOAT16 FLOAT32 FLOAT64"
    assert len({getattr(nccl, f"NCCL_{name}") for name in elements.split()}) == 10
    assert len({getattr(nccl, f"NCCL_{name}") for name in ("SUM", "PROD", "MIN", "MAX")}) == 4
