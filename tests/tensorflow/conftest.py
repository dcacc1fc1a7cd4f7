"""The check_*.py files run inside every rank of a job. test_tensorflow.py launches them."""

import pytest

import ringreduce


@pytest.fixture(scope="session")
def job():
    ringreduce.init()
    yield
    ringreduce.shutdown()
