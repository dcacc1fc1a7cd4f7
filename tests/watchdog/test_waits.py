"""Deadlocks, stalls, and the picture of a running job."""

import os
import re
import signal

import pytest

from tests.watchdog.tools import Job, seconds


def rows(report):
    return [re.split(r"  +", line.strip()) for line in report.splitlines() if line.startswith("  rank")]


@pytest.mark.parametrize(("launcher", "transport"), [("ringrun", "auto"), ("mpirun", "ring")])
def test_operations_that_can_never_match(launcher, transport):
    source = """
        if rank == 1:
            hvd.allgather(np.ones(1), name="images\\x1b[2J")
        hvd.allreduce(1.0, name="loss")
        """
    with Job.of(4, source, {**seconds(warning=3), "RINGREDUCE_TRANSPORT": transport}, launcher) as job:
        assert job.wait() != 0
        (report,) = job.reports()
        assert report.startswith("deadlock: ranks 0-3 are blocked")
        assert rows(report) == [
            ["ranks 0, 2-3", "allreduce 'loss'", f"train.py:{job.line('loss')}", "waits for rank 1"],
            [
                "rank 1",
                r"allgather 'images\x1b[2J'",
                f"train.py:{job.line('images')}",
                "waits for ranks 0, 2-3",
            ],
        ]
        assert job.verdict() == {"cause": "deadlock", "ranks": [0, 1, 2, 3]}


def test_a_rank_that_comes_late_to_a_deadlock_is_listed_too():
    source = """
        time.sleep(1.0 * (rank == 2))
        hvd.allreduce(1.0, name="abc"[rank])
        """
    with Job.of(3, source, seconds(warning=9)) as job:
        assert job.wait(15) != 0 and job.verdict() == {"cause": "deadlock", "ranks": [0, 1, 2]}, job.output
        assert "rank 2  allreduce 'c'" in job.reports()[0]


def test_a_deadlock_through_a_process_set_and_a_pair_while_another_rank_works():
    source = """
        first, second = hvd.add_process_set([0, 1]), hvd.add_process_set([0, 2])
        if rank == 0: hvd.barrier(first)
        if rank == 1: hvd.recv(np.zeros(1), 2)
        if rank == 2: hvd.allreduce(1.0, process_set=second)
        time.sleep(60)
        """
    with Job.of(4, source, seconds(warning=3)) as job:
        assert job.wait(30) != 0
        assert [(who, what, missing) for who, what, _, missing in rows(job.reports()[0])] == [
            ("rank 0", "barrier among ranks 0-1", "waits for rank 1"),
            ("rank 1", "message '#1 from rank 2 to rank 1'", "waits for rank 2"),
            ("rank 2", "allreduce among ranks 0, 2", "waits for rank 0"),
        ]
        assert job.verdict() == {"cause": "deadlock", "ranks": [0, 1, 2]}


def test_a_rank_that_does_not_come_is_shown_with_back_off_and_at_last_ends_the_job():
    source = """
        def load_batch():
            time.sleep(60)
        pair = hvd.add_process_set([1, 2])
        if rank == 2: load_batch()
        if rank == 1: hvd.barrier(pair)
        handle = hvd.allreduce_async(1.0, name="loss")
        while not hvd.poll(handle): time.sleep(0.01)
        """
    with Job.of(3, source, seconds(warning=0.7, shutdown=4)) as job:
        assert job.wait(30) != 0
        *warnings, last = job.reports()
        assert 2 <= len(warnings) <= 3 and all("The job goes on" in each for each in warnings), job.output
        assert re.match(r"rank 2 on \S+ has kept others waiting for 4 s", last) and "The job ends" in last
        assert [row[-1] for row in rows(last)] == ["waits for ranks 1-2", "waits for rank 2"]
        assert f"line {job.line('sleep(60)')}, in load_batch" in last
        assert job.verdict() == {"cause": "stall", "ranks": [2]}


def test_one_signal_shows_every_rank_once():
    source = """
        def evaluate():
            while not os.path.exists(os.environ["RINGRUN_VERDICT"] + ".go"): time.sleep(0.01)
        say("up")
        evaluate() if rank == 1 else None
        hvd.barrier()
        """
    with Job.of(3, source) as job:
        job.expect(r"(?s)(up\n.*){3}")
        job.process.send_signal(signal.SIGQUIT)
        job.expect("ranks 0, 2 on .*: waiting in barrier")
        job.expect(r"(?s)rank 1 on \S+ running.*in evaluate")
        with pytest.raises(AssertionError):
            job.expect(r"(?s)(doing now.*){2}", timeout=1.2)
        os.kill(job.pid(2), signal.SIGURG)
        job.expect(r"(?s)(doing now.*){2}")
        (job.folder / "verdict.go").touch()
        assert job.wait() == 0 and len(job.reports()) == 2


def test_unnamed_reductions_from_different_lines_get_one_warning():
    source = """
        for _ in range(3):
            hvd.broadcast(np.ones(1), 0) if rank else None
            None if rank else hvd.broadcast(np.ones(1), 0)
            assert hvd.allreduce(1, op=hvd.Sum) == 3
        say("alike so far")
        hvd.barrier()
        for _ in range(3):
            if rank == 1:
                total = hvd.allreduce(10, op=hvd.Sum)  # accuracy
            else:
                total = hvd.allreduce(1, op=hvd.Sum)  # loss
            assert total == 12
        """
    with Job.of(3, source) as job:
        assert job.wait() == 0
        assert job.output.count("different lines") == 1
        assert rows(job.output) == [
            ["ranks 0, 2", "allreduce", f"train.py:{job.line('# loss')}"],
            ["rank 1", "allreduce", f"train.py:{job.line('# accuracy')}"],
        ]


@pytest.mark.parametrize(
    ("keeper", "status"), [("threading.Thread(target=upload).start()", 0), ("atexit.register(upload)", 3)]
)
def test_what_keeps_a_rank_from_exiting_is_shown(keeper, status):
    source = f"""
        import atexit
        def upload():
            time.sleep(60)
        if rank == 1:
            {keeper}
            sys.exit({status})
        hvd.barrier()
        """
    with Job.of(2, source, seconds(warning=1, shutdown=1)) as job:
        assert job.wait(15) != 0
        (report,) = job.reports()
        assert "its script has ended" in report and "use daemon threads" in report
        assert f"line {job.line('sleep(60)')}, in upload" in report


def test_a_deadlock_that_an_idle_thread_might_yet_resolve_is_called_one():
    source = """
        threading.Thread(target=threading.Event().wait).start()
        hvd.allreduce(1.0, name="ab"[rank])
        """
    with Job.of(2, source, seconds(warning=1, shutdown=1)) as job:
        assert job.wait(15) != 0
        assert "They wait for each other: a deadlock, unless" in job.reports()[0]
