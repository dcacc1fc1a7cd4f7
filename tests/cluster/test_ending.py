"""However a job ends, every process is gone within 10 s, and the status is not 0."""

import signal
import subprocess
import time

import pytest

from tests.cluster.tools import assert_no_processes, start_lingering
from tests.launcher.tools import MPICH, await_lines, needs_mpich, python


def test_a_failing_rank(cluster):
    code = "world = start(); world.barrier()\nif world.rank == 1: os._exit(5)\ntime.sleep(300)"
    done = cluster.run(["ringrun", "-H", "host1,host2,host3", *python(code)])
    # A peer's MPI may see the socket close first, and say so.
    ours = [line for line in done.stderr.splitlines() if not line.startswith("[mpi]")]
    assert (done.returncode, ours) == (5, ["ringrun: rank 1 on host2 exited with status 5."])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_ringrun(cluster, number):
    job = start_lingering(cluster)
    job.send_signal(number)
    assert_no_processes(cluster)
    assert job.wait(1) in (128 + number, -number)
    assert cluster.shell("ls /dev/shm; ls $TMPDIR", "host2") == ""


@pytest.mark.parametrize(
    ("host", "name", "environ"),
    [
        ("host2", "prted", {}),
        ("host1", "prterun", {}),
        pytest.param("host2", "hydra_pmi_proxy", {"MPI4PY_LIBMPI": str(MPICH / "lib")}, marks=needs_mpich),
    ],
)
def test_a_daemon_dies(cluster, host, name, environ):
    job = start_lingering(cluster, env=environ)
    (daemon,) = (each for each in cluster.processes(host) if each.name() == name)
    daemon.kill()
    assert_no_processes(cluster)
    assert job.wait(1) == 1
    assert f"ringrun: {host}: " in (errors := job.stderr.read()) and "killed by SIGKILL" in errors, errors


def test_a_whole_host_dies(own_cluster):
    job = start_lingering(own_cluster)
    doomed = own_cluster.processes("host2")
    for step in ("suspend", "kill"):
        for process in doomed:
            getattr(process, step)()
    assert_no_processes(own_cluster)
    assert job.wait(1) == 1 and "host2: the connection was lost" in job.stderr.read()


def start_without_init(cluster, seconds):
    command = [
        "ringrun",
        "--silence-seconds",
        "2",
        "-H",
        "host1,host2",
        "sh",
        "-c",
        f"echo up; sleep {seconds}",
    ]
    job = cluster.popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    await_lines(job.stdout, 2)
    return job


def test_a_host_freezes_under_ranks_that_never_call_init(own_cluster):
    job = start_without_init(own_cluster, 300)
    for process in own_cluster.processes("host2"):
        process.suspend()
    assert job.wait(12) == 1 and "host2: it has been frozen or unreachable for 2 s" in job.stderr.read()


def test_ctrl_z_is_no_silence(cluster):
    job = start_without_init(cluster, 4)
    job.send_signal(signal.SIGTSTP)
    time.sleep(3.5)
    job.send_signal(signal.SIGCONT)
    assert job.wait(20) == 0, job.stderr.read()
