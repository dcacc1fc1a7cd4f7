import re
import sys

import pytest

from tests.support import hosts
from tests.support.launch import ROOT, launch, ringrun, run_checks

# The checks' programs are tiny, so their machine code is not worth optimising. XLA's own passes still run.
QUICK_XLA = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"


def accuracy_in(output):
    (accuracy,) = re.findall(r"held-out accuracy ([\d.]+)% with 2 ranks", output)
    return float(accuracy)


def test_ops_and_training(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", QUICK_XLA)
    run_checks(2, "tests/tensorflow", timeout=600)


def test_buckets_between_hosts():
    """Each variable is a bucket, and each rank a host, so buckets travel while the graph goes on."""
    chosen = "check_training and function and (test_tape or loop or sync) or rounds_only"
    run_checks(3, "-p", "tests.tensorflow.separate_hosts", "tests/tensorflow", "-k", chosen)


def test_the_tape_example_learns():
    job = ringrun(2, "examples/tensorflow_tape.py", timeout=180)
    assert job.returncode == 0, job.stdout
    assert accuracy_in(job.stdout) >= 96


def test_the_v1_example_trains_on_two_hosts_and_resumes(tmp_path):
    if not hosts.available():
        pytest.skip("network namespaces cannot be made here")
    mpirun = "mpirun -np 2 -x PATH -mca btl_tcp_if_include eth0 -H host1:1,host2:1".split()  # noqa: SIM905
    mpirun += ["--bind-to", "none"]  # Both hosts would take this machine's first core.
    example = ["python", "examples/tensorflow_v1.py", "--checkpoints", tmp_path]
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    with hosts.Cluster(2) as cluster:
        for first, last in ((0, 200), (200, 205)):
            command = [*mpirun, *example, "--steps", str(last)]
            job = cluster.run(command, host="host1", cwd=ROOT, env=as_root, timeout=240)
            assert job.returncode == 0, job.stdout + job.stderr
            assert job.stdout.count(f"starts at step {first}\n") == 2
            assert accuracy_in(job.stdout) >= 96
        assert cluster.bytes_sent("host2") > 200 * 4 * 9000  # The model has more parameters than that.


def test_an_unknown_tensorflow_is_refused():
    source = "import tensorflow as tf, keras; tf.__version__ = '3.0.0'; import ringreduce.tensorflow"
    job = launch([sys.executable, "-c", source], timeout=120)
    assert "ImportError: ringreduce cannot work with TensorFlow 3.0.0. Install" in job.stdout
