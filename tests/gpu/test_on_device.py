"""What `make test-gpu` runs. One GPU is enough. docs/gpus.md gives an order for a first run."""

import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from tests.gpu import killed
from tests.gpu.more_routes import CHECKS, OPTIONS
from tests.support.launch import BIN, launch, ringrun, run_checks

pytestmark = pytest.mark.gpu

ROUTES = ["default", "ipc", "staged", "nccl", "hierarchical"]
LAYOUTS = [(1, "default"), (1, "nccl"), *((n, route) for n in (2, 4) for route in ROUTES), (4, "equal_hosts")]


@pytest.fixture(autouse=True)
def on_cuda(monkeypatch):
    monkeypatch.setenv("CHECK_DEVICE", "cuda")


@pytest.mark.parametrize(("ranks", "route"), LAYOUTS, ids=[f"{n}_ranks-{route}" for n, route in LAYOUTS])
def test_behaviour(ranks, route):
    """Ranks take turns on one card, so four are slow. The front ends do not depend on their number."""
    selection = f"{route}-torch" + f" or {route}-cupy" * (ranks < 4)
    run_checks(ranks, *CHECKS, "-k", selection, timeout=400)


@pytest.mark.parametrize("transport", ["nccl", "auto"])
def test_training(monkeypatch, transport):
    monkeypatch.setenv("RINGREDUCE_GPU_TRANSPORT", transport)
    run_checks(2, "--noconftest", "tests/gpu/check_training.py", timeout=300)


@pytest.mark.parametrize("transport", ["ipc", "nccl", "staged"])
def test_demo(transport):
    settings = {
        "RINGREDUCE_GPU_TRANSPORT": transport.replace("ipc", "auto"),
        "RINGREDUCE_LOG_LEVEL": "INFO",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
    }
    job = ringrun(2, "examples/digits.py", timeout=200, env=settings)
    assert job.returncode == 0, job.stdout
    assert f"CUDA tensors use the {transport} transport among 2 ranks" in job.stdout
    assert float(re.search(r"held-out accuracy ([\d.]+)%.* cuda", job.stdout)[1]) >= 97


@pytest.mark.parametrize(("tool", "ranks"), [("memcheck", 2), ("initcheck", 1)])
def test_sanitizer(tool, ranks):
    """initcheck cannot see what another process writes. The other tools concern what our kernels lack."""
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    sanitizer = [program, "--tool", tool, "--error-exitcode", 9, "--target-processes", "application-only"]
    sanitizer += ["--report-api-errors", "no"]
    checks = ["-m", "pytest", "-qx", *OPTIONS, "tests/gpu/check_kernels.py", "-k", "default-cupy"]
    settings = {"CHECK_UNPOOLED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    job = launch([BIN / "ringrun", "-np", ranks, *sanitizer, sys.executable, *checks], 240, settings)
    assert job.returncode == 0, job.stdout
    assert job.stdout.count("ERROR SUMMARY: 0 errors") == job.stdout.count(" passed") == ranks, job.stdout


def megabytes_in_use():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True, timeout=30).split()))


def test_killing_a_rank_ends_the_job_and_frees_the_gpu():
    allowed = megabytes_in_use() + 50  # A context alone takes several hundred.
    deadline = killed.check_that_the_job_ends({}) + killed.MOST_SECONDS
    while (used := megabytes_in_use()) > allowed and time.time() < deadline:
        time.sleep(0.2)
    assert used <= allowed
