"""The check_*.py files run inside every rank of a job. test_keras.py launches them on each back end."""

from tests.tensorflow.conftest import job  # noqa: F401
