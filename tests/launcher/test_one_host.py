"""ringrun on this host: starting, and every way of ending."""

import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from ringreduce.launcher.environment import usable_cores
from tests.launcher.tools import (
    CENSUS,
    LINGER,
    MPICH,
    RINGRUN,
    alive,
    assert_empties,
    await_lines,
    needs_mpich,
    python,
    reports,
    ringrun,
)


@pytest.fixture
def started(tmp_path):
    """Start a job of 2 ranks, wait for a line from each, and give ringrun's process and all below it."""
    jobs = []

    def start(code):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        environ = {**os.environ, "TMPDIR": str(tmp_path)}
        jobs.append(subprocess.Popen([RINGRUN, "-np", "2", *python(code)], env=environ, text=True, **pipes))
        await_lines(jobs[-1].stdout, 2)
        return jobs[-1], psutil.Process(jobs[-1].pid).children(recursive=True)

    yield start
    for job in jobs:
        job.kill()
        job.communicate(timeout=20)


def shared_folders(processes):
    return {each.environ().get("OMPI_MCA_btl_sm_backing_directory") for each in processes} - {None}


def test_more_ranks_than_cores_form_one_job():
    size = min(len(os.sched_getaffinity(0)) + 1, 9)
    done = ringrun("-np", str(size), *python(CENSUS))
    assert [(each["rank"], each["sum"]) for each in reports(done)] == [
        (r, sum(range(size + 1))) for r in range(size)
    ]
    assert done.stderr == ""


@needs_mpich
def test_the_mpi_that_the_user_names_is_used():
    done = ringrun("-np", "2", *python(CENSUS), env={"MPI4PY_LIBMPI": str(MPICH / "lib")})
    assert [(each["mpi"], each["sum"]) for each in reports(done)] == [("MPICH", 3)] * 2


def test_an_environment_that_is_not_activated_and_a_long_temporary_folder_with_spaces(tmp_path):
    (folder := tmp_path / ("long name " * 12)).mkdir()
    code = "import json, os, sys; print(json.dumps([sys.prefix, os.environ['TMPDIR']]))"
    done = ringrun("-np", "1", "python", "-c", code, env={"PATH": "/usr/bin:/bin", "TMPDIR": str(folder)})
    assert reports(done) == [[sys.prefix, str(folder)]]


def test_ranks_share_the_cores_and_are_not_pinned(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    command = python('report([os.environ["OMP_NUM_THREADS"], len(os.sched_getaffinity(0))])')
    share, cpus = str(max(1, usable_cores() // 2)), len(os.sched_getaffinity(0))
    assert reports(ringrun("-np", "2", *command)) == [[share, cpus]] * 2
    pinned = ringrun(
        "-np", "2", "-x", "OMP_NUM_THREADS=5", "--binding-args=--bind-to hwthread:overload-allowed", *command
    )
    assert reports(pinned) == [["5", 1]] * 2


def test_a_job_can_start_inside_a_rank():
    inner = [RINGRUN, "-np", "2", *python(CENSUS)]
    done = ringrun(
        "-np", "1", *python(f"import subprocess; start(); subprocess.check_call({inner!r}); finish()")
    )
    assert done.returncode == 0 and done.stdout.count('"sum": 3') == 2, done.stderr


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("os._exit(7)", 7, r"rank 1 on \S+ exited with status 7\."),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, r"rank 1 on \S+ was killed by SIGKILL.*"),
        ("os._exit(0)", 1, r"rank 1 on \S+ exited with status 0 while others still ran.*"),
    ],
)
def test_the_first_failure_is_the_verdict_in_one_line(ending, status, message):
    done = ringrun("-np", "3", *python(f"world = start()\nif world.rank == 1: {ending}\ntime.sleep(300)"))
    assert done.returncode == status
    assert re.fullmatch(f"ringrun: {message}\n", done.stderr)


def test_a_rank_that_never_uses_mpi_may_finish_early():
    done = ringrun("-np", "2", "sh", "-c", 'sleep "$((RINGREDUCE_RANK * 2))"; echo "$HOROVOD_LOCAL_RANK"')
    assert reports(done) == [0, 1]


@pytest.mark.parametrize(
    ("name", "status", "hint"), [("absent", 127, "not found"), ("./t.py", 126, "python ./t.py")]
)
def test_a_command_that_cannot_run(tmp_path, name, status, hint):
    (tmp_path / "t.py").write_text("")
    done = ringrun("-np", "2", name, cwd=tmp_path, env={"PATH": "/usr/bin:/bin"})
    assert done.returncode == status and hint in done.stderr and done.stderr.count("\n") == 1


def test_mpiexecs_own_complaint_is_shown():
    done = ringrun("-np", "2", "--mpi-args=--no-such-flag", "true")
    assert done.returncode == 1 and "no-such-flag" in done.stderr and "mpiexec exited" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_no_file(started, tmp_path, number):
    job, processes = started(LINGER)
    folders = shared_folders(processes)
    job.send_signal(number)
    assert job.wait(10) in (128 + number, -number)
    assert_empties(lambda: alive(processes))
    assert folders and not any(map(os.path.exists, folders)) and not any(tmp_path.glob("ringrun.*"))


def test_ranks_get_time_to_save_and_are_then_killed(started):
    code = """
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1.5), report("saved")))
        report("up")
        time.sleep(300)
    """
    job, processes = started(code)
    began = time.monotonic()
    job.terminate()
    output, _ = job.communicate(timeout=20)
    assert (output.count("saved"), alive(processes)) == (2, [])
    assert time.monotonic() - began < 10


def test_ctrl_z_suspends_the_ranks_too(started):
    job, processes = started("report('up'); time.sleep(300)")
    ranks = [each for each in processes if "RINGREDUCE_RANK" in each.environ()]
    assert len(ranks) == 2
    job.send_signal(signal.SIGTSTP)
    assert_empties(lambda: [each for each in (*ranks, psutil.Process(job.pid)) if each.status() != "stopped"])
    job.send_signal(signal.SIGCONT)
    assert_empties(lambda: [each for each in ranks if each.status() == "stopped"])


def test_sigusr1_is_passed_on(started):
    job, _ = started("signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))\nreport('up')\ntime.sleep(300)")
    job.send_signal(signal.SIGUSR1)
    assert job.wait(10) == 0


def test_ranks_do_not_outlive_a_killed_agent(started, request):
    job, processes = started("start().barrier()\nreport('up')\ntime.sleep(300)")
    (agent,) = psutil.Process(job.pid).children()
    for folder in shared_folders(processes):  # Only the agent would remove it.
        request.addfinalizer(functools.partial(shutil.rmtree, folder))
    agent.kill()
    assert job.wait(10) == 1 and "agent" in job.stderr.read()
    assert_empties(lambda: alive(processes))


def test_horovods_usual_mpi_arguments(tmp_path):
    arguments = f"-bind-to none -map-by slot -x LD_LIBRARY_PATH=/new -x PATH -x NOT_SET -wdir {tmp_path}"
    code = "report([os.getcwd(), *(os.environ[name] for name in ('LD_LIBRARY_PATH', 'IFS', 'OPTIND'))])"
    done = ringrun("-np", "2", "--mpi-args", arguments, *python(code), env={"IFS": "x", "OPTIND": "7"})
    assert reports(done) == [[str(tmp_path), "/new", "x", "7"]] * 2
