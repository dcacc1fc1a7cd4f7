"""ringreduce.keras with the order of arguments of horovod.tensorflow.keras."""

from __future__ import annotations

from typing import Any

import ringreduce.keras
from ringreduce.collectives.compression import Compressor
from ringreduce.collectives.ops import ReduceOp
from ringreduce.common import *  # noqa: F403
from ringreduce.keras import Compression as Compression
from ringreduce.keras import PartialDistributedOptimizer as PartialDistributedOptimizer
from ringreduce.keras import allgather as allgather
from ringreduce.keras import allreduce as allreduce
from ringreduce.keras import broadcast as broadcast
from ringreduce.keras import broadcast_global_variables as broadcast_global_variables
from ringreduce.keras import load_model as load_model
from ringreduce.keras import reducescatter as reducescatter
from ringreduce.process_sets import ProcessSet, global_process_set
from ringreduce.tensorflow.keras import callbacks as callbacks
from ringreduce.tensorflow.keras import elastic as elastic


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = ReduceOp.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Make a Keras optimizer use the gradients of all the ranks, and return it."""
    how = compression, sparse_as_dense, gradient_predivide_factor, op
    passes = backward_passes_per_step, average_aggregated_gradients
    return ringreduce.keras.PartialDistributedOptimizer(
        optimizer, name, "", "", *how, *passes, groups, process_set, None, scale_local_gradients
    )
