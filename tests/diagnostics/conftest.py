import shutil
import subprocess

import pytest

from tests.gpu.conftest import double as double
from tests.support import hosts


@pytest.fixture(scope="package")
def two_hosts():
    if not hosts.available():
        pytest.skip("network namespaces cannot be made here")
    with hosts.Cluster(2, shm_mb=64, docker0=True) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def time_namespaces():
    if not shutil.which("unshare") or subprocess.run(["unshare", "--time", "true"], timeout=10).returncode:
        pytest.skip("time namespaces cannot be made here")
