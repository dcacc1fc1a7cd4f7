"""The public functions, with Horovod's arguments. Optimizers ignore `name`, devices and groups."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import keras

from ringreduce.collectives.compression import Compressor
from ringreduce.collectives.ops import ReduceOp
from ringreduce.keras import backends, internals, saved
from ringreduce.keras.optimizer import distribute
from ringreduce.keras.reducer import Reducer
from ringreduce.process_sets import ProcessSet, global_process_set


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = ReduceOp.Average,
    num_groups: int = 0,
    groups: Any = None,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    local_layers: Any = None,
) -> Any:
    """Make a Keras optimizer use the gradients of all the ranks, and return it."""
    how = compression, sparse_as_dense, op, gradient_predivide_factor, process_set, scale_local_gradients
    reducer = Reducer(backends.current(), *how, local_layers)
    return distribute(optimizer, reducer, backward_passes_per_step, average_aggregated_gradients)


def PartialDistributedOptimizer(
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
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """Like DistributedOptimizer, but the gradients of `local_layers` stay on each rank."""
    how = compression, sparse_as_dense, op, gradient_predivide_factor, process_set, scale_local_gradients
    reducer = Reducer(backends.current(), *how, local_layers)
    return distribute(optimizer, reducer, backward_passes_per_step, average_aggregated_gradients)


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = Compressor,
    legacy_opts: bool = False,
    **options: Any,
) -> Any:
    """A saved model whose optimizer has its state and is distributed as it was, but for these `options`."""
    if legacy_opts:
        raise ValueError("Keras 3 has no legacy optimizers. Leave out legacy_opts.")
    classes = {each.__name__: each for each in custom_optimizers or ()}
    model = keras.saving.load_model(filepath, custom_objects={**classes, **(custom_objects or {})})
    if getattr(model, "optimizer", None) is None:
        return model
    options = saved.options_of(model.optimizer) | options
    if options.pop("had_process_set", False) and "process_set" not in options:
        raise ValueError(
            f"The optimizer in {filepath} was distributed over a process set, which a file cannot hold. "
            "Pass process_set to load_model()."
        )
    local_places = options.pop("local_places", ())
    DistributedOptimizer(model.optimizer, compression=compression, **options)
    for place in local_places:
        model.optimizer.register_local_var(internals.variables_to_train(model.optimizer)[place])
    return model


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compressor,
) -> Any:
    """The reduction of a number, an array or a tensor, as the back end's tensor. By default the average."""
    factors = {"prescale_factor": prescale_factor, "postscale_factor": postscale_factor}
    return _call("allreduce", value, name=name, average=average, op=op, compression=compression, **factors)


def allgather(value: Any, name: str | None = None) -> Any:
    """All ranks' values joined along the first dimension, as the back end's tensor."""
    return _call("allgather", value, name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """The root's value, as the back end's tensor."""
    return _call("broadcast", value, root_rank=root_rank, name=name)


def reducescatter(value: Any, name: str | None = None, op: int = ReduceOp.Average) -> Any:
    """This rank's share of the rows of the reduction, as the back end's tensor."""
    return _call("reducescatter", value, name=name, op=op)


def broadcast_global_variables(root_rank: int) -> None:
    """Always raises: Keras 3 has no global variables. Use BroadcastGlobalVariablesCallback."""
    raise RuntimeError(
        "Keras 3 has no global variables to broadcast. "
        f"Pass callbacks.BroadcastGlobalVariablesCallback({root_rank}) to fit()."
    )


def _call(collective: str, value: Any, **options: Any) -> Any:
    return getattr(backends.current().collectives, collective)(keras.ops.convert_to_tensor(value), **options)
