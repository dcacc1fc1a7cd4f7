"""Names, argument orders and defaults, as Horovod 0.28.1 documents them. We may add arguments at the end."""

import inspect
import sys

import pytest

import ringreduce
import ringreduce.torch as hvd
from tests.support.launch import BIN, launch

PS = "process_set=global_process_set"
SCALES = "prescale_factor=1.0, postscale_factor=1.0"
COMPRESSION = "compression=Compression.none"
REDUCE = f"average=None, name=None, op=None, {SCALES}, {PS}"
REDUCE_COMPRESSED = f"average=None, name=None, {COMPRESSION}, op=None, {SCALES}, {PS}"

COLLECTIVES = {
    "init": "comm=None, process_sets=None",
    "shutdown is_initialized rank size local_rank local_size cross_rank cross_size is_homogeneous": "",
    "mpi_threads_supported mpi_enabled mpi_built gloo_enabled gloo_built nccl_built": "",
    "ddl_built ccl_built cuda_built rocm_built stop_timeline": "",
    "start_timeline": "file_path, mark_cycles=False",
    "ProcessSet": "ranks_or_comm",
    "add_process_set remove_process_set": "process_set",
    "allreduce": f"tensor, {REDUCE_COMPRESSED}",
    "grouped_allreduce": f"tensors, {REDUCE_COMPRESSED}",
    "allreduce_ allreduce_async allreduce_async_": f"tensor, {REDUCE}",
    "grouped_allreduce_ grouped_allreduce_async grouped_allreduce_async_": f"tensors, {REDUCE}",
    "allgather allgather_async": f"tensor, name=None, {PS}",
    "grouped_allgather grouped_allgather_async": f"tensors, name=None, {PS}",
    "broadcast broadcast_ broadcast_async broadcast_async_": f"tensor, root_rank, name=None, {PS}",
    "alltoall alltoall_async": f"tensor, splits=None, name=None, {PS}",
    "reducescatter": f"tensor, name=None, {COMPRESSION}, op=Average, {PS}, {SCALES}",
    "grouped_reducescatter": f"tensors, name=None, {COMPRESSION}, op=Average, {PS}, {SCALES}",
    "reducescatter_async": f"tensor, name=None, op=Average, {PS}, {SCALES}",
    "grouped_reducescatter_async": f"tensors, name=None, op=Average, {PS}, {SCALES}",
    "poll synchronize": "handle",
    "join": "device=-1",
    "barrier": PS,
    "broadcast_object": f"obj, root_rank=0, name=None, {PS}",
    "allgather_object": "obj, name=None",
}
TORCH_ONLY = {
    "sparse_allreduce_async": f"tensor, name, op, {PS}",
    "broadcast_parameters": "params, root_rank",
    "broadcast_optimizer_state": "optimizer, root_rank, model=None",
    "DistributedOptimizer": f"optimizer, named_parameters=None, {COMPRESSION}, backward_passes_per_step=1, "
    f"op=Average, gradient_predivide_factor=1.0, num_groups=0, groups=None, sparse_as_dense=False, {PS}",
    "SyncBatchNorm": "num_features, eps=1e-5, momentum=0.1, affine=True, track_running_stats=True",
}


def cases(module, surface):
    return [
        pytest.param(module, name, arguments, id=f"{module.__name__}.{name}")
        for names, arguments in surface.items()
        for name in names.split()
    ]


@pytest.mark.parametrize(
    ("module", "name", "arguments"), cases(ringreduce, COLLECTIVES) + cases(hvd, COLLECTIVES | TORCH_ONLY)
)
def test_signature(module, name, arguments):
    theirs = list(inspect.signature(eval(f"lambda {arguments}: None", vars(hvd).copy())).parameters.values())
    ours = list(inspect.signature(getattr(module, name)).parameters.values())
    assert [each.name for each in ours[: len(theirs)]] == [each.name for each in theirs]
    for own, documented in zip(ours, theirs, strict=False):
        assert documented.default is documented.empty or own.default == documented.default
    assert all(
        each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in ours[len(theirs) :]
    )


def test_constants_and_exceptions():
    from ringreduce.common import exceptions

    assert [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product] == list(range(6))
    assert exceptions.HorovodInternalError is hvd.HorovodInternalError
    assert issubclass(hvd.MismatchError, hvd.HorovodInternalError)
    assert issubclass(hvd.HorovodInternalError, RuntimeError)
    assert exceptions.HostsUpdatedInterrupt(True).skip_sync
    assert issubclass(exceptions.HorovodVersionMismatchError, ImportError)


def test_questions_before_init_are_value_errors():
    for question in hvd.rank, hvd.size, hvd.local_rank, hvd.cross_size, hvd.barrier:
        with pytest.raises(ValueError, match=r"call init\(\) first"):
            question()
    assert hvd.global_process_set.size() is None


HOROVOD_SCRIPT = """
import subprocess, sys
import horovod.torch as hvd
from horovod.common.exceptions import HorovodInternalError
from horovod.torch.compression import Compressor
from horovod.torch.mpi_ops import is_homogeneous
import ringreduce.torch, torch

assert hvd is ringreduce.torch and sys.argv[1:] == ["a b"]
hvd.init()
subprocess.run([sys.executable, "-c", "import horovod; horovod.allreduce"], check=True)
try:
    import horovod.mxnet
except ImportError:
    print("total", hvd.allreduce(torch.ones(()), op=hvd.Sum).item())
"""


@pytest.mark.parametrize(
    "launcher",
    [
        [BIN / "ringrun", "-np", 2, "--as-horovod", sys.executable],
        [
            BIN / "mpirun",
            "--allow-run-as-root",
            "--oversubscribe",
            "-np",
            2,
            sys.executable,
            "-m",
            "ringreduce.as_horovod",
        ],
    ],
    ids=["ringrun", "mpirun"],
)
def test_an_unchanged_horovod_script(launcher, tmp_path):
    (tmp_path / "train.py").write_text(HOROVOD_SCRIPT)
    job = launch([*launcher, tmp_path / "train.py", "a b"])
    assert (job.returncode, job.stdout.count("total 2.0")) == (0, 2), job.stdout


def test_horovod_means_nothing_elsewhere():
    job = launch([BIN / "ringrun", "-np", 1, sys.executable, "-c", "import ringreduce, horovod"])
    assert "No module named 'horovod'" in job.stdout
