"""The names that every front end exports, whatever its tensors are."""

from ringreduce.collectives.control import barrier, join
from ringreduce.collectives.handles import poll, synchronize
from ringreduce.collectives.objects import allgather_object, broadcast_object
from ringreduce.collectives.ops import ReduceOp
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
Min = ReduceOp.Min
Max = ReduceOp.Max
Product = ReduceOp.Product

__all__ = [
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
    "barrier",
    "broadcast_object",
    "cross_rank",
    "cross_size",
    "global_process_set",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "poll",
    "rank",
    "remove_process_set",
    "shutdown",
    "size",
    "synchronize",
]
