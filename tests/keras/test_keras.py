import pytest

from tests.support.launch import ringrun, run_checks
from tests.tensorflow.test_tensorflow import QUICK_XLA, accuracy_in


@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
def test_two_ranks_train_as_one_process(backend, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    monkeypatch.setenv("XLA_FLAGS", QUICK_XLA)
    run_checks(2, "tests/keras", timeout=600)


def test_the_example_learns():
    job = ringrun(2, "examples/keras_fit.py", timeout=180)
    assert job.returncode == 0, job.stdout
    assert accuracy_in(job.stdout) >= 96
