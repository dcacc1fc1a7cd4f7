"""The scripts that need a GPU, at toy sizes without one, so that they work when there is one."""

import sys

from tests.support.launch import launch, run_checks


def test_training(monkeypatch):
    monkeypatch.setenv("CHECK_DEVICE", "cpu")
    run_checks(2, "--noconftest", "tests/gpu/check_training.py")


def test_the_benchmark(double):
    job = launch(
        [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--only", "packing"], 200, double
    )
    assert job.returncode == 0 and job.stdout.count("Target: ") == 3, job.stdout
