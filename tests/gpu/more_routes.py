"""A pytest plugin that adds the routes which need a particular layout to those of the behaviour suite."""

import os

from tests.behaviour.routes import GPU_ROUTES, TINY

pytest_plugins = ["tests.behaviour.conftest"]  # Its fixtures, for this folder too.

OPTIONS = ["--noconftest", "-p", __name__]
CHECKS = [*OPTIONS, "tests/behaviour", "tests/gpu/check_streams.py", "tests/gpu/check_kernels.py"]

GPU_ROUTES["ipc"] = lambda rank: TINY  # `auto` takes it where the ranks share a GPU.
GPU_ROUTES["equal_hosts"] = lambda rank: {
    **TINY,
    "RINGREDUCE_HOST_ID": "ab"[rank % 2],
    "RINGREDUCE_GPU_TRANSPORT": "hierarchical",
}


def pytest_configure():
    os.environ["SHARED_BUS_ID"] = "one"  # As on the one card that `make test-gpu` needs.
