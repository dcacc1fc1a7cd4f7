"""What `make test-gpu` runs. One GPU is enough."""

import re

import pytest

from tests.support.launch import ringrun, run_checks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("route", ["default", "staged", "nccl", "hierarchical"])
@pytest.mark.parametrize("ranks", [1, 2, 4], ids="{}_ranks".format)
@pytest.mark.parametrize(
    "checks", ["tests/behaviour", "tests/gpu/check_streams.py"], ids=["suite", "streams"]
)
def test_behaviour(monkeypatch, ranks, route, checks):
    monkeypatch.setenv("CHECK_DEVICE", "cuda")
    run_checks(ranks, checks, "-k", f"{route}-cupy or {route}-torch", timeout=400)


@pytest.mark.parametrize("transport", ["nccl", "staged"])
def test_demo(transport):
    settings = {"RINGREDUCE_GPU_TRANSPORT": transport, "RINGREDUCE_LOG_LEVEL": "INFO"}
    job = ringrun(2, "examples/digits.py", timeout=300, env=settings)
    assert job.returncode == 0, job.stdout
    assert f"CUDA tensors use the {transport} transport among 2 ranks" in job.stdout
    assert float(re.search(r"held-out accuracy ([\d.]+)%.* cuda", job.stdout)[1]) >= 97
