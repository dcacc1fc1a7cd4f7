import contextlib

import psutil
import pytest

from tests.cluster.tools import assert_no_processes, everything
from tests.support import hosts


@pytest.fixture(scope="session", autouse=True)
def namespaces():
    if not hosts.available():
        pytest.skip("network namespaces cannot be made here")


@pytest.fixture(scope="package")
def awkward_hosts(namespaces):
    with hosts.Cluster(3, shm_mb=64, docker0=True, firewalled=True) as cluster:
        yield cluster


@pytest.fixture
def cluster(awkward_hosts):
    """Three hosts, each with a docker0, a firewalled interface and 64 MB of /dev/shm."""
    yield awkward_hosts
    try:
        assert_no_processes(awkward_hosts)
    finally:  # One failure must not fail the tests that follow.
        for process in everything(awkward_hosts):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture
def own_cluster():
    """Two plain hosts that a test may damage."""
    with hosts.Cluster(2) as cluster:
        yield cluster
