"""No false alarms. Each pause here outlasts the deadlines for deadlock and for silence."""

import os
import signal
import time

import psutil
import pytest

from tests.watchdog.tools import Job, seconds

SHORT = seconds(warning=1, shutdown=0, silence=1.5)


def assert_unharmed(job):
    assert job.wait() == 0 and job.verdict() is None, job.output
    assert all("The job goes on" in report for report in job.reports()), job.output


def test_a_call_that_holds_the_gil_is_shown_and_left_to_finish():
    source = """
        def evaluate():
            assert ctypes.PyDLL(None).sleep(4) == 0  # Not cut short by a signal.
        evaluate() if rank == 0 else None
        hvd.barrier()
        """
    with Job.of(3, source, SHORT) as job:
        assert_unharmed(job)
        report = job.reports()[0]
        assert "in a call that holds the GIL" in report and f"line {job.line('PyDLL')}, in evaluate" in report


@pytest.mark.parametrize("threads", [4, 32])
def test_busy_threads_are_not_taken_for_a_held_gil(threads):
    source = f"""
        def descend(depth):
            return depth and descend(depth - 1)
        def work():
            start.wait()
            while time.monotonic() < end:
                descend(900)
        start, end = threading.Event(), time.monotonic() + 5
        workers = [threading.Thread(target=work) for _ in range({threads} * rank)]
        for each in workers:
            each.start()
        start.set()
        for each in workers:
            each.join()
        hvd.barrier()
        """
    with Job.of(2, source, seconds(warning=0.5, shutdown=0)) as job:
        assert_unharmed(job)
        assert job.reports() and "holds the GIL" not in job.output, job.output


def test_helper_threads_that_submit_late():
    source = """
        def helper(name, warm):
            warm and hvd.allreduce(1.0, name="warm")
            time.sleep(1.3)
            hvd.allreduce(1.0, name=name)
        for daemon in False, True:  # A daemon counts once it has submitted.
            thread = threading.Thread(target=helper, args=("ab"[rank], daemon), daemon=daemon)
            thread.start()
            hvd.allreduce(1.0, name="ba"[rank])
            thread.join()
        """
    with Job.of(2, source, SHORT) as job:
        assert_unharmed(job)


def test_ranks_that_finish_early_join_early_or_listen_in_the_background():
    source = """
        rest = hvd.add_process_set([0, 1])
        if rank == 0:
            threading.Thread(target=hvd.recv, args=(np.zeros(1), 1), daemon=True).start()
        for _ in range(0 if rank == 2 else 100):
            hvd.allreduce(1.0)
            time.sleep(0.02)
        hvd.join()
        for _ in range(0 if rank == 2 else 100):
            hvd.barrier(rest)
            time.sleep(0.02)
        if rank == 1:
            hvd.send(np.zeros(1), 0)
        """
    with Job.of(3, source, seconds(warning=1.5, shutdown=1.5, silence=1.5)) as job:
        assert_unharmed(job)
        assert not job.reports()


def test_forked_workers_neither_end_the_job_nor_hide_a_death():
    source = """
        for ending in sys.exit, lambda: sys.exit(3), lambda: 1 / 0, lambda: os.kill(os.getpid(), 9):
            if (worker := os.fork()) == 0:
                ending()
            assert os.wait()[0] == worker
        try:
            os.wait()
        except ChildProcessError:  # The warden is no child of a rank.
            hvd.barrier()
        if rank == 1:
            if os.fork() == 0:
                time.sleep(1.5)
            os._exit(9)
        hvd.allreduce(1.0, name="after the forks")
        """
    with Job.of(2, source) as job:
        assert job.wait(20) == 9
        (report,) = job.reports()
        assert report.startswith("rank 1 ") and "after the forks" in report


def test_ctrl_z_is_no_freeze_and_ctrl_c_interrupts_any_wait():
    source = """
        say("up")
        try:
            [hvd.barrier, lambda: hvd.recv(np.zeros(1), 3), hvd.join, lambda: time.sleep(60)][rank]()
        except KeyboardInterrupt:
            say("interrupted")
            time.sleep(0.7)  # Leaving would end the others' waits too.
        """
    with Job.of(4, source, seconds(silence=1)) as job:
        job.expect(r"(?s)(up\n.*){4}")
        job.process.send_signal(signal.SIGTSTP)
        time.sleep(2.5)
        assert psutil.Process(job.pid(3)).status() == psutil.STATUS_STOPPED
        job.process.send_signal(signal.SIGCONT)
        time.sleep(1)
        job.process.send_signal(signal.SIGINT)
        assert job.wait(5) == 128 + signal.SIGINT
        assert job.output.count("interrupted") == 4 and not job.reports(), job.output


def test_the_warden_is_cheap_and_gpus_get_the_same_deadline():
    source = """
        from ringreduce.transports.cuda import watch
        time.sleep(0.7)
        say("deadline", watch.DEADLINE_SECONDS)
        time.sleep(2.5 * rank)
        hvd.barrier()
        """
    with Job.of(2, source, seconds(shutdown=77)) as job:
        job.expect("deadline 77.0")
        (warden,) = job.wardens()
        assert warden.cpu_percent(1.5) < 2
        assert_unharmed(job)


@pytest.mark.parametrize("on", [True, False])
def test_on_one_host_it_uses_no_network_and_it_can_be_switched_off(on):
    off = {**seconds(silence=0), "RINGREDUCE_STALL_CHECK_DISABLE": "1"}
    with Job.of(2, "hvd.shutdown(); hvd.init(); say('up'); time.sleep(60)", {} if on else off) as job:
        job.expect("up")
        assert [warden.net_connections("inet") for warden in job.wardens()] == [[]] * on
        os.kill(job.pid(0), signal.SIGKILL)
        assert job.wait() != 0
