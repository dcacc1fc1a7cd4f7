"""Making the ranks' Keras variables alike, and noticing when they are not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.broadcast import Broadcast
from ringreduce.collectives.objects import allgather_object
from ringreduce.diagnostics import replicas
from ringreduce.keras import backends, internals
from ringreduce.keras.optimizer import distribution_of, innermost
from ringreduce.process_sets import ProcessSet

_CURE = (
    "Pass BroadcastGlobalVariablesCallback(0) to fit(), and compile with a DistributedOptimizer. A saved "
    "model keeps the latter only through ringreduce.keras.load_model()."
)


def to_numpy(value: Any) -> Any:
    return backends.current().to_numpy(value)


def without(variables: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    unwrap = backends.current().unwrap
    unwanted = {id(unwrap(each)) for each in others}
    return [each for each in variables if id(unwrap(each)) not in unwanted]


def broadcast(variables: Sequence[Any], root_rank: int, process_set: ProcessSet) -> None:
    coordinator = process_set.coordinator()
    values = list(map(to_numpy, variables))
    request = Broadcast(ARRAYS, coordinator.group, values, root_rank)
    coordinator.run(request, "Keras variables")
    if coordinator.group.job_rank != root_rank:
        for variable, value in zip(variables, request.result, strict=True):
            variable.assign(value)


def shared(model: Any, weights: Sequence[Any], local: Sequence[Any]) -> list[Any]:
    """Without `local`, and without those that the model's optimizer keeps local."""
    distribution = distribution_of(model.optimizer)
    return without(distribution.reducer.shared(weights) if distribution else weights, local)


def broadcast_model(model: Any, local: Sequence[Any], root_rank: int, process_set: ProcessSet) -> None:
    """Its shared weights, and its optimizer's state for them."""
    weights, optimizer, state = shared(model, model.weights, local), model.optimizer, []
    if optimizer is not None:
        if any(allgather_object(optimizer.built, "the optimizer is built", process_set)):
            internals.build(optimizer, model.trainable_weights)
        state = without(optimizer.variables, internals.accumulators(innermost(optimizer)))
        # Keras names a variable's optimizer state after it.
        prefixes = tuple(each.path.replace("/", "_") + "_" for each in without(model.weights, weights))
        state = [each for each in state if not each.name.startswith(prefixes)]
    broadcast(weights + state, root_rank, process_set)
    for layer in internals.layers_of(model):
        if isinstance(layer, keras.layers.Normalization):  # It computes with copies of its weights.
            layer.finalize_state()


def fingerprints(variables: Sequence[Any], optimizer: Any) -> Iterator[replicas.Fingerprint]:
    if isinstance(optimizer, keras.Optimizer) and hasattr(optimizer, "learning_rate"):  # Not MultiOptimizer.
        yield replicas.hyper_parameter("learning_rate", float(to_numpy(optimizer.learning_rate)))
    for variable in variables:
        flat = to_numpy(variable).reshape(-1)
        samples = flat[:: len(flat) // replicas.SAMPLES + 1].astype(np.float64)
        epsilon = replicas.epsilon_of(variable.dtype.endswith("16"))
        yield replicas.Fingerprint(f"variable {variable.path!r}", samples, replicas.tolerance(epsilon), _CURE)
