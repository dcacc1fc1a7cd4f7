"""What the replica check compares of an optimizer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.optim import Optimizer

from ringreduce.diagnostics import replicas
from ringreduce.diagnostics.replicas import Fingerprint

_CURE = (
    "Call broadcast_parameters(model.state_dict(), root_rank=0) and broadcast_optimizer_state(optimizer, "
    "root_rank=0) after building or loading them. If you do, look for what changes a parameter or its "
    "reduced gradient on one rank alone: a term added to .grad, Embedding's max_norm, or a "
    "GradScaler after join()."
)


def of_optimizer(
    optimizer: Optimizer, parameters: Sequence[torch.Tensor], names: Mapping[int, str]
) -> Iterator[Fingerprint]:
    """Hyper-parameters come first: where they differ, that is why the parameters do."""
    for index, group in enumerate(optimizer.param_groups):
        for key in sorted(group.keys() - {"params"}):
            for value in group[key] if isinstance(group[key], tuple | list) else [group[key]]:
                if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1):
                    yield replicas.hyper_parameter(f"{key!r} of parameter group {index}", float(value))
    for place, parameter in enumerate(parameters):
        if parameter.is_floating_point() or parameter.is_complex():
            yield from _of_tensor(f"parameter {names.get(id(parameter), place)!r}", parameter.detach())


def of_gradients(parameters: Sequence[torch.Tensor], names: Mapping[int, str]) -> Iterator[Fingerprint]:
    for place, parameter in enumerate(parameters):
        if (grad := parameter.grad) is not None and not grad.is_sparse:
            yield from _of_tensor(f"the gradient of {names.get(id(parameter), place)!r}", grad.detach())


def _of_tensor(subject: str, tensor: torch.Tensor) -> Iterator[Fingerprint]:
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    tolerance = replicas.tolerance(torch.finfo(flat.dtype).eps)
    yield Fingerprint(subject, flat[:: len(flat) // replicas.SAMPLES + 1].tolist(), tolerance, _CURE)
    if len(flat) >= replicas.SAMPLES:
        # These see every element. Unlike a sum, they do not depend on the number of threads.
        yield Fingerprint(subject, torch.stack(torch.aminmax(flat)).tolist(), tolerance, _CURE)
