"""The check_*.py files run inside every rank of a job. test_tensorflow.py launches them."""

import gc

import pytest

import ringreduce


@pytest.fixture(scope="session")
def job():
    gc.freeze()  # Otherwise every full collection goes through all that the frameworks have imported.
    ringreduce.init()
    yield
    ringreduce.shutdown()
