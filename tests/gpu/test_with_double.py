"""The CUDA path with real ranks and MPI, and a stand-in for CuPy and NCCL."""

import textwrap

import pytest

from tests.support.launch import run_checks, run_script


@pytest.mark.parametrize(
    ("ranks", "checks", "selection"),
    [
        (1, "tests/behaviour", "(default-cupy or nccl-cupy) and every"),
        (2, "tests/behaviour", "default-cupy and (many or every_dtype)"),
        (3, "tests/behaviour", "cupy and not default"),
        (3, "tests/gpu/check_streams.py", "cupy and not default"),
    ],
)
def test_behaviour(double, monkeypatch, ranks, checks, selection):
    for name, value in double.items():
        monkeypatch.setenv(name, value)
    run_checks(ranks, checks, "-o", "pythonpath=. tests/gpu/double", "-k", selection, timeout=120)


def run(double, source, **environment):
    prelude = "import cupy, pytest\nfrom cupy.cuda import nccl\nones = cupy.asarray(np.ones(4))\n"
    return run_script(2, prelude + textwrap.dedent(source), env={**double, **environment})


def succeeds(job):
    assert job.returncode == 0, job.stdout


@pytest.mark.parametrize(("transport", "calls"), [("auto", []), ("nccl", ["allReduce", "destroy"])])
def test_ranks_that_share_a_gpu(double, transport, calls):
    source = f"""
        assert hvd.allreduce(ones, op=hvd.Sum).tolist() == [2] * 4
        hvd.shutdown()
        assert nccl.calls == {calls}, nccl.calls
    """
    succeeds(run(double, source, SHARED_BUS_ID="one", RINGREDUCE_GPU_TRANSPORT=transport))


def test_one_ranks_problem_is_every_ranks_error_and_the_job_goes_on(double):
    source = """
        def fails(collective, text):
            with pytest.raises(hvd.HorovodInternalError, match=f"failed on rank 1: .*{text}"):
                collective(ones)

        odd = hvd.rank() == 1
        from ringreduce.transports.cuda import libraries
        import importlib, types
        def without_cupy(name):
            raise ImportError(name)
        libraries.importlib = types.SimpleNamespace(import_module=without_cupy) if odd else importlib
        fails(hvd.allreduce, "need CuPy.* pip install cupy-cuda13x nvidia-nccl-cu13")
        libraries.importlib = importlib

        nccl.available = not odd
        fails(hvd.allreduce, "need NCCL.* pip install cupy-cuda13x nvidia-nccl-cu13")
        nccl.available = True

        cupy.cuda.free_bytes = 40 if odd else 1 << 30
        fails(hvd.allreduce, "out of memory")  # For our buffers.
        cupy.cuda.free_bytes = 1 << 30
        assert hvd.allreduce(ones).tolist() == [1] * 4
        cupy.cuda.free_bytes = 40 if odd else 1 << 30
        fails(hvd.allgather, "out of memory")  # For the result.
        cupy.cuda.free_bytes = 1 << 30

        ones.device.id = int(odd)
        fails(hvd.allreduce_, "is on cuda:1, but this rank's GPU is cuda:0")
        ones.device.id = 0
        assert hvd.allgather(ones).tolist() == [1] * 8
    """
    succeeds(run(double, source))


def test_nccls_start_has_a_deadline(double):
    source = """
        from ringreduce.transports.cuda import communicator
        communicator.START_SECONDS = 0.2
        nccl.NcclCommunicator = lambda *arguments: time.sleep(60)
        os.environ["RINGREDUCE_START_TIMEOUT"] = "0.2"
        hvd.shutdown()
        hvd.init()
        with pytest.raises(RuntimeError, match="on ranks 0-1: NCCL did not start within 0.2 s"):
            hvd.allreduce(ones)
    """
    succeeds(run(double, source))


STUCK_PEER = """
    from ringreduce.transports.cuda import gpu, watch
    hvd.allreduce(ones).get()
    hvd.barrier()
    if hvd.rank() == 1:
        cupy.cuda.streams[gpu.Gpu.own.stream].queue(lambda: time.sleep(60))
        hvd.allreduce_async(ones, name="stuck")
        time.sleep(60)
    watch.DEADLINE_SECONDS = 0.3
    handle = hvd.allreduce_async(ones, name="stuck")
"""


def test_a_stuck_operation_is_aborted_and_raises(double):
    waiting = """
    while "abort" not in nccl.calls:
        time.sleep(0.01)
    hvd.synchronize(handle)
    """
    job = run(double, STUCK_PEER + waiting)
    assert job.returncode != 0
    assert "RingreduceError: allreduce 'stuck' on rank 0 cannot complete: NCCL has not" in job.stdout


def test_a_rank_ends_before_it_can_use_an_unfinished_result(double):
    job = run(double, STUCK_PEER + "    print('used', hvd.synchronize(handle).get(), flush=True)")
    assert job.returncode != 0
    assert "This rank ends now" in job.stdout and "used [" not in job.stdout
