"""A rank dies, leaves or freezes while others need it."""

import json
import os
import signal
import socket
import time

import pytest

from tests.launcher.tools import needs_mpich
from tests.watchdog.tools import Job, seconds

HOST = socket.gethostname()


@pytest.mark.parametrize(
    ("launcher", "victim", "act", "words"),
    [
        ("ringrun", 1, "raise KeyError('batch')", "KeyError: 'batch'"),
        ("mpirun", 0, "raise KeyError('batch')", "KeyError: 'batch'"),
        ("ringrun", 0, "os.kill(os.getpid(), 9)", "SIGKILL"),
        ("mpirun", 2, "os.kill(os.getpid(), 9)", "signal 9"),
        ("ringrun", 2, "sys.exit(0)", "exited with status 0"),
        ("ringrun", 1, "threading.Timer(60, print).start(); sys.exit(3)", "called sys.exit(3), and Python"),
        ("mpirun", 1, "hvd.shutdown(); time.sleep(60)", "called shutdown()"),
        pytest.param("mpich", 1, "raise KeyError('batch')", "KeyError: 'batch'", marks=needs_mpich),
    ],
)
def test_a_rank_ends_while_others_need_it(launcher, victim, act, words):
    source = f"""
        if rank == {victim}:
            time.sleep(0.5)
            say("now")
            {act}
        hvd.allreduce(1.0, name="loss")
        """
    with Job.of(3, source, launcher=launcher) as job:
        job.expect("now")
        assert job.wait(5) != 0
        (report,) = job.reports()
        assert report.startswith(f"rank {victim} on {HOST} ") and words in job.output, job.output
        assert f"allreduce 'loss'  train.py:{job.line('loss')}" in report
        assert job.output.count("Traceback") == act.startswith("raise")
        assert job.verdict() == {"cause": "died", "ranks": [victim]}


@pytest.mark.parametrize("wrapped", ['OSError(f"in a graph: {error}") from None', "OSError() from error"])
def test_the_rank_that_left_is_blamed_through_a_frameworks_own_error(wrapped):
    source = f"""
        try:
            rank == 1 or hvd.barrier()  # Here.
        except hvd.PeerLeftError as error:
            raise {wrapped}
        finally:
            hvd.shutdown()
        """
    with Job.of(3, source) as job:
        assert job.wait() != 0 and job.verdict() == {"cause": "died", "ranks": [1]}, job.output
        assert f"barrier  train.py:{job.line('Here')}" in job.reports()[0]
        assert "Traceback" not in job.output


@pytest.mark.parametrize(
    "setup",
    ["pass", "sys.excepthook = sys.__excepthook__", "sys.stdout.close()"],
    ids=["plain", "another excepthook", "no stdout"],
)
def test_a_rank_that_raises_and_is_slow_to_exit_is_the_one_that_the_launcher_names(setup):
    source = f"""
        if rank == 1:
            {setup}
            threading.Thread(target=time.sleep, args=(60,)).start()
            say("now")
            hvd.allreduce(1.0, name=7)  # Here.
        hvd.allreduce(1.0, name="loss")
        """
    with Job.of(2, source) as job:
        job.expect("now")
        assert job.wait(5) == 1
        (report,) = job.reports()
        assert report.startswith(f"rank 1 on {HOST} raised an exception at train.py:{job.line('Here')}: Type")
        assert "allreduce 'loss'" in report and f"ringrun: rank 1 on {HOST}" in report, job.output
        assert job.output.count("Traceback") == 1


def test_an_exception_that_a_test_runner_has_kept_or_an_exit_that_was_caught_is_no_failure():
    source = """
        import code, contextlib
        with contextlib.suppress(SystemExit):
            sys.exit(3)
        threading.Timer(0.2, lambda: say("sum", hvd.allreduce(1, op=hvd.Sum))).start()
        code.InteractiveInterpreter().runsource("1 / 0")
        assert sys.last_value
        """
    with Job.of(2, source) as job:
        assert job.wait() == 0 and not job.reports() and job.output.count("sum 2") == 2, job.output


def test_a_long_message_keeps_its_end_and_cannot_pass_for_the_reports_own_lines():
    source = r"""
        if rank == 1:
            raise OSError("stack\n" * 1000 + "The job goes on.\x1b[2J")
        hvd.barrier()
        """
    with Job.of(2, source) as job:
        assert job.wait() != 0
        assert "\n    The job goes on.\\x1b[2J\nThe job ends." in job.reports()[0], job.output


@needs_mpich
def test_the_first_death_is_named_where_the_launcher_kills_all_at_once():
    with Job.of(3, "time.sleep(0.5); os._exit(0) if rank == 1 else hvd.barrier()", launcher="mpich") as job:
        job.wait()
        assert [report.split(" on ")[0] for report in job.reports()] == ["rank 1"], job.output


def test_the_survivors_get_time_to_handle_sigterm():
    source = """
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(2), say("saved"), os._exit(0)))
        hvd.barrier()
        os._exit(5) if rank else time.sleep(60)
        """
    with Job.of(2, source) as job:
        assert job.wait() == 5 and "saved" in job.output, job.output


@pytest.mark.parametrize("launcher", ["ringrun", "mpirun"])
def test_a_frozen_rank_ends_the_job(launcher):
    with Job.of(
        3, "while True: hvd.allreduce(np.ones(1000), name='loss')", seconds(silence=1.5), launcher
    ) as job:
        victim = 0 if launcher == "ringrun" else 2
        job.pid(1)
        os.killpg(os.getpgid(job.pid(victim)), signal.SIGSTOP)
        began = time.monotonic()
        assert job.wait(8) != 0 and time.monotonic() - began > 1.5
        (report,) = job.reports()
        assert report.startswith(f"rank {victim} on {HOST} has been frozen for 1.5 s")
        assert job.verdict() == {"cause": "frozen", "ranks": [victim]}


def test_each_rank_may_have_a_verdict_file_of_its_own(tmp_path):
    source = f"""
        hvd.shutdown()
        os.environ.update(RINGRUN_VERDICT=f"{tmp_path}/{{rank}}", RINGREDUCE_SILENCE_SECONDS="0.5")
        hvd.init()
        os.kill(os.getpid(), signal.SIGSTOP) if rank else hvd.barrier()
        """
    with Job.of(2, source) as job:
        assert job.wait() != 0 and len(job.reports()) == 1, job.output
    verdicts = {file.name: json.loads(file.read_text()) for file in tmp_path.iterdir()}
    assert verdicts == {rank: {"cause": "frozen", "ranks": [1]} for rank in "01"}


def test_a_message_from_a_rank_that_left_before_they_ever_talked():
    source = """
        if rank == 0:
            try:
                hvd.recv(np.zeros(1), 1)
            except hvd.PeerLeftError as error:
                say(error)
        """
    with Job.of(2, source) as job:
        assert job.wait(15) == 0 and "because rank 1 has exited" in job.output and not job.reports()


def test_a_rank_that_does_not_come_back_to_init():
    source = """
        hvd.shutdown()
        time.sleep(1.5) if rank else hvd.init()  # Again.
        """
    with Job.of(2, source, seconds(warning=0.6)) as job:
        assert job.wait(15) != 0
        stall, *_, death = job.reports()
        assert f"rank 0  init()  train.py:{job.line('Again')}  waits for rank 1" in stall
        assert death.startswith(f"rank 1 on {HOST} exited") and "init()" in death


def test_the_job_outlives_its_watchdog():
    with Job.of(2, "say('up'); time.sleep(1.5); hvd.barrier()", seconds(silence=0.5)) as job:
        job.expect("up")
        (warden,) = job.wardens()
        warden.kill()
        assert job.wait() == 0 and job.output.count("The job goes on without it") == 1
