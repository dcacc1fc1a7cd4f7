import pytest

from tests.cluster.tools import assert_no_processes
from tests.support import hosts


@pytest.fixture
def cluster():
    if not hosts.available():
        pytest.skip("network namespaces cannot be made here")
    with hosts.Cluster(3) as made:
        yield made
        assert_no_processes(made)
