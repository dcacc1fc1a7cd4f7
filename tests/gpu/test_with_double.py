"""The CUDA path with real ranks and MPI, and a stand-in for CuPy and NCCL."""

import textwrap

import pytest

from tests.gpu import killed
from tests.gpu.more_routes import CHECKS
from tests.support.launch import run_checks, run_script

# To keep these tests short, NCCL takes the whole suite, and each other route what concerns transports.
GENERAL = "bad_input or coordination or exact_at_the_limits or scaling_gives or (every_ and int)"
KERNELS = "test_packing or in_vectors or narrowing"
OTHERS = "ipc-cupy or staged-cupy or hierarchical-cupy"


@pytest.mark.parametrize(
    ("ranks", "selection"),
    [
        (1, "(default-cupy or nccl-cupy) and (every_op or every_dtype) and float32"),
        (2, "default-cupy and (many_slots or check_kernels or late)"),
        (3, f"(nccl-cupy or ({OTHERS}) and not ({GENERAL})) and not ({KERNELS})"),
        (4, "equal_hosts-cupy and (reducescatter or allgather or broadcast or magnitude)"),
    ],
    ids=["alone", "full_steps", "small_steps", "equal_hosts"],
)
def test_behaviour(double, monkeypatch, ranks, selection):
    for name, value in double.items():
        monkeypatch.setenv(name, value)
    run_checks(ranks, *CHECKS, "-o", "pythonpath=. tests/gpu/double", "-k", selection, timeout=300)


def run(double, source, **environment):
    prelude = "import cupy, pytest\nfrom cupy.cuda import memory, nccl\nones = cupy.asarray(np.ones(4))\n"
    return run_script(2, prelude + textwrap.dedent(source), env={**double, **environment})


def succeeds(job):
    assert job.returncode == 0, job.stdout


def test_ranks_that_share_a_gpu(double):
    source = """
        def start(transport):
            hvd.shutdown()
            os.environ["RINGREDUCE_GPU_TRANSPORT"] = transport
            hvd.init()
            assert hvd.allreduce(ones, op=hvd.Sum).tolist() == [2] * 4
            return type(hvd.global_process_set.coordinator().group.gpu.transport).__name__

        cupy.cuda.interprocess.allowed = hvd.rank() == 0
        assert start("auto") == "Staged"
        cupy.cuda.interprocess.allowed = True
        assert (start("auto"), nccl.calls) == ("Ipc", [])
        assert start("nccl") == "Nccl"
        cupy.cuda.runtime.eventQuery = lambda event: 710  # A kernel's assertion failed: no event will pass.
        hvd.shutdown()
        assert nccl.calls == ["allReduce", "destroy"], nccl.calls
    """
    job = run(double, source, SHARED_BUS_ID="one")
    succeeds(job)
    assert "CUDA IPC failed on rank 1: " in job.stdout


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

        cupy.__version__ = "13.6.0" if odd else "14.0.0"
        fails(hvd.allreduce, "need CuPy 14 or later, not 13.6.0.* pip install --upgrade cupy-cuda13x")
        cupy.__version__ = "14.0.0"

        nccl.available = not odd
        fails(hvd.allreduce, "need NCCL.* pip install cupy-cuda13x nvidia-nccl-cu13")
        nccl.available = True

        memory.free_bytes = 40 if odd else 1 << 30
        fails(hvd.allreduce, "out of memory")  # For our buffers.
        memory.free_bytes = 1 << 30
        assert hvd.allreduce(ones).tolist() == [1] * 4
        memory.free_bytes = 40 if odd else 1 << 30
        fails(hvd.allgather, "out of memory")  # For the result.
        memory.free_bytes = 1 << 30

        memory.free_bytes = 4000 if odd else 1 << 30  # For temporary arrays.
        fails(lambda _: hvd.allreduce(cupy.asarray(np.arange(4))), "out of memory")
        fails(lambda each: hvd.allreduce(each, op=hvd.Adasum), "out of memory")
        fails(lambda each: hvd.reducescatter(each, prescale_factor=2), "out of memory")
        if not odd:
            fails(hvd.allreduce, "out of memory")  # Rank 1 has joined.
        hvd.join()
        memory.free_bytes = 1 << 30

        ones.device.id = int(odd)
        fails(hvd.allreduce_, "is on cuda:1, but this rank's GPU is cuda:0")
        ones.device.id = 0
        assert hvd.allgather(ones).tolist() == [1] * 8
    """
    succeeds(run(double, source))


def test_what_is_reserved_covers_the_temporary_arrays(double):
    source = """
        from ringreduce.transports.cuda.gpu import Gpu
        reserved = []
        Gpu.reserve = lambda _, size: reserved.append(size)
        for dtype, op in ("float64", hvd.Adasum), ("bfloat16", hvd.Adasum), ("int64", hvd.Average):
            tensor = cupy.asarray(np.ones(1 << 19, dtype))
            before = memory.most_pooled_bytes = memory.pooled_bytes
            hvd.allreduce_(tensor, op=op, postscale_factor=2).get()
            assert reserved[-1] / 4 < memory.most_pooled_bytes - before < reserved[-1], dtype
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
    assert "RingreduceError: allreduce 'stuck' on rank 0 cannot complete: the GPU has not" in job.stdout


def test_a_rank_ends_before_it_can_use_an_unfinished_result(double):
    job = run(double, STUCK_PEER + "    print('used', hvd.synchronize(handle).get(), flush=True)")
    assert job.returncode != 0
    assert "This rank ends now" in job.stdout and "used [" not in job.stdout


def test_a_communicator_is_not_aborted_under_a_call(double):
    source = """
        from ringreduce.transports.cuda import watch
        hvd.allreduce(ones).get()
        hvd.barrier()
        watch.DEADLINE_SECONDS, watch._CALL_SECONDS = 0.1, 0.1
        nccl.NcclCommunicator.allReduce = lambda *arguments: time.sleep(60)
        nccl.NcclCommunicator.abort = lambda _: print("freed under the call", flush=True)
        hvd.allreduce(ones)
    """
    job = run(double, source)
    assert job.returncode != 0
    assert "a call is stuck inside NCCL" in job.stdout and "freed under" not in job.stdout


def test_killing_a_rank_ends_the_job(double):
    killed.check_that_the_job_ends(double)
