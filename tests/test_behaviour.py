import pytest

from tests.support.launch import run_checks


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 7])
def test_collectives_on_every_transport(ranks):
    run_checks(ranks, "tests/behaviour")
