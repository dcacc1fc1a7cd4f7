"""Checks that run inside every rank of a job. tests/test_training.py launches them."""

from tests.behaviour.conftest import route  # noqa: F401
