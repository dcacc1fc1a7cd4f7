import os
import subprocess
from pathlib import Path

import pytest

from tests.support.launch import ROOT

DOUBLE = Path(__file__).with_name("double")


@pytest.fixture(scope="session")
def double(tmp_path_factory):
    """The environment in which ranks import the stand-in as `cupy`."""
    library = tmp_path_factory.mktemp("kernels") / "kernels.so"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
    flags += ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]  # A GPU faults there.
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, *flags, DOUBLE / "kernels_on_cpu.cpp", "-o", library], check=True, timeout=120)
    return {"PYTHONPATH": f"{DOUBLE}:{ROOT}", "KERNELS_ON_CPU": str(library), "CHECK_DEVICE": "double"}
