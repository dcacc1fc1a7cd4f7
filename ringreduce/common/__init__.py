"""The names that every front end exports, whatever its tensors are."""

from ringreduce.collectives.control import barrier, join
from ringreduce.collectives.handles import poll, synchronize
from ringreduce.collectives.metrics import average_metric
from ringreduce.collectives.objects import allgather_object, broadcast_object
from ringreduce.collectives.ops import ReduceOp
from ringreduce.common.timeline import start_timeline, stop_timeline
from ringreduce.common.util import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from ringreduce.errors import HorovodInternalError, MismatchError, PeerLeftError, RingreduceError
from ringreduce.process_sets import ProcessSet, global_process_set
from ringreduce.runtime import (
    add_process_set,
    cross_rank,
    cross_size,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    remove_process_set,
    shutdown,
    size,
)

Average = ReduceOp.Average
Sum = ReduceOp.Sum
Adasum = ReduceOp.Adasum
Min = ReduceOp.Min
Max = ReduceOp.Max
Product = ReduceOp.Product

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "MismatchError",
    "PeerLeftError",
    "ProcessSet",
    "Product",
    "RingreduceError",
    "Sum",
    "add_process_set",
    "allgather_object",
    "average_metric",
    "barrier",
    "broadcast_object",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]
