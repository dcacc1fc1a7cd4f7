"""How a job starts and ends, and what one rank's trouble does to the others."""

import os

import pytest

from tests.support.launch import ringrun, run_script

both_transports = pytest.mark.parametrize("env", [{}, {"RINGREDUCE_TRANSPORT": "ring"}], ids=["auto", "ring"])


@pytest.mark.parametrize("others", ["hvd.barrier()", "time.sleep(600)"])
def test_an_uncaught_exception_ends_the_job(others):
    job = run_script(
        3,
        f"""
        import threading
        if hvd.rank() == 1:
            threading.Thread(target=time.sleep, args=(600,)).start()
            raise KeyError("the real cause")
        {others}
        """,
    )
    assert job.returncode == 1
    assert "KeyError: 'the real cause'" in job.stdout


@both_transports
def test_the_failing_ranks_status_is_the_jobs(env):
    job = run_script(3, "sys.exit(7) if hvd.rank() == 2 else hvd.barrier()", env=env)
    assert job.returncode == 7, job.stdout


@pytest.mark.parametrize("hosts", ["aaaa", "abcd", "abba"])
def test_every_rank_learns_which_one_has_left(hosts):
    source = f"""
import os
os.environ["RINGREDUCE_HOST_ID"] = {hosts!r}[int(os.environ["OMPI_COMM_WORLD_RANK"])]
import ringreduce as hvd
hvd.init()
hvd.barrier()
if hvd.rank() != 2:
    try:
        hvd.allreduce(1.0, name="loss")
    except hvd.PeerLeftError as error:
        print(error)
"""
    job = ringrun(4, "-c", source)
    assert job.returncode == 0, job.stdout
    for rank in 0, 1, 3:
        assert f"allreduce 'loss' on rank {rank} cannot complete, because rank 2 has exited" in job.stdout


@both_transports
def test_ranks_may_finish_early_and_with_requests_unmatched(env):
    source = """
        hvd.allreduce_async(np.ones(1), name=f"only on rank {hvd.rank()}")
        time.sleep(hvd.rank() * 0.3)
        print("finished")
        """
    job = run_script(3, source, env=env)
    assert job.returncode == 0
    assert [line.split()[-1] for line in job.stdout.splitlines()] == ["finished"] * 3


@both_transports
def test_a_wait_can_be_interrupted_and_the_job_goes_on(env):
    source = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        hvd.barrier()
        if hvd.rank() == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            try:
                hvd.allreduce(1.0, name="late")
            except KeyboardInterrupt:
                print("interrupted")
            hvd.barrier()
        else:
            hvd.barrier()
            assert hvd.allreduce(3.0, name="late") == 2
        assert hvd.allreduce(1, op=hvd.Sum) == 2
        """
    job = run_script(2, source, env=env)
    assert (job.returncode, job.stdout.count("interrupted")) == (0, 1), job.stdout


def test_a_forked_child_is_not_a_rank():
    source = """
        if os.fork() == 0:
            try:
                hvd.barrier()
            except RuntimeError as error:
                print(error)
            sys.exit(0)
        assert os.wait()[1] == 0
        assert hvd.allreduce(1, op=hvd.Sum) == 2
        """
    job = run_script(2, source)
    assert (job.returncode, job.stdout.count("forked")) == (0, 2), job.stdout


def test_a_program_that_uses_mpi_itself():
    source = """
from mpi4py import MPI
import ringreduce as hvd
half = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank % 2)
hvd.init(half)
assert (hvd.rank(), hvd.size(), hvd.allreduce(1, op=hvd.Sum)) == (half.rank, half.size, half.size)
if MPI.COMM_WORLD.allreduce(1) == 3 and hvd.size() == 1:
    raise KeyError("the real cause")
__import__("time").sleep(600)
"""
    job = ringrun(3, "-c", source)
    assert job.returncode == 1
    assert "KeyError: 'the real cause'" in job.stdout
    assert "AssertionError" not in job.stdout


def test_settings_that_differ_between_ranks_are_refused():
    source = """
import os
os.environ["RINGREDUCE_CACHE_CAPACITY"] = os.environ["OMPI_COMM_WORLD_RANK"]
import ringreduce
ringreduce.init()
"""
    job = ringrun(2, "-c", source)
    assert job.returncode == 1
    assert "the ranks disagree on RINGREDUCE_CACHE_CAPACITY" in job.stdout


def test_shared_memory_has_no_name_and_is_small():
    source = """
        shared = [line for line in open("/proc/self/maps") if " rw-s " in line]
        ((span, *_, name, state),) = [line.split() for line in shared if "ringreduce" in line]
        start, end = (int(address, 16) for address in span.split("-"))
        assert (name, state) == ("/memfd:ringreduce", "(deleted)") and end - start < 8 << 20
        hvd.barrier()
        os.kill(os.getpid(), 9)
        """
    before = set(os.listdir("/dev/shm"))
    job = run_script(8, source)
    assert job.returncode == 128 + 9, job.stdout
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "ringreduce" in name]


def test_shared_memory_goes_with_its_process_set_and_needs_no_garbage_collection():
    source = """
        import gc
        gc.disable()
        def segments():
            return open("/proc/self/maps").read().count("/memfd:ringreduce")
        kept = hvd.allreduce_async(np.ones(1))
        hvd.synchronize(kept)
        pair = hvd.add_process_set([0, 1])
        if hvd.rank() < 2:
            hvd.barrier(pair)
            hvd.recv(np.ones(1), 0) if hvd.rank() else hvd.send(np.ones(1), 1)
        before = segments()
        hvd.remove_process_set(pair)
        assert (before, segments()) == ((3, 2) if hvd.rank() < 2 else (1, 1))
        hvd.shutdown()
        assert segments() == 0
        """
    job = run_script(3, source)
    assert job.returncode == 0, job.stdout


def test_an_object_of_a_class_that_only_its_sender_has_defined():
    source = """
        if hvd.rank() == 0:
            class Scaler:
                def apply(self, value):
                    return 3 * value
            own = [bytes(1 << 20), Scaler()]
        print("got", hvd.broadcast_object(own if hvd.rank() == 0 else None)[1].apply(2))
        """
    assert run_script(2, source).stdout.count("got 6") == 2
