"""Every private name of PyTorch's that we lean on. tests/test_torch_internals.py fails if one changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.hooks import RemovableHandle

BatchNorm = _BatchNorm  # The base of those for each number of dimensions.

# Differs for each call of backward(), re-entrant ones too.
current_backward: Callable[[], int] = torch._C._current_graph_task_id

# At the end of a backward(), the node of an outer backward() that called it; else None.
enclosing_node: Callable[[], Any] = torch._C._current_autograd_node

# Runs a function when the current backward() has finished. If that raises, the function is dropped.
at_end_of_backward: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)

_storage_of = torch._C._storage_address  # type: ignore[attr-defined]
_storage_users = torch._C._storage_Use_Count


def storage_users(tensors: Iterable[torch.Tensor]) -> list[int]:
    """For each, how many tensors use its storage. A storage object in Python counts as one too."""
    return list(map(_storage_users, map(_storage_of, tensors)))


def likeness(tensors: Iterable[torch.Tensor]) -> Callable[..., bool]:
    """Tells in one call whether its arguments differ from these only in their addresses and values.

    Never give it a nested tensor: PyTorch aborts the process.
    """
    guards = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    if guards is None:  # PyTorch no longer uses it itself. Without it we are only slower.
        return lambda *_: False
    check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


# Goes up with each change in place.
version: Callable[[torch.Tensor], int] = attrgetter("_version")


def first_after_accumulation(parameter: Any, hook: Callable[..., None]) -> RemovableHandle:
    """A post-accumulate hook that runs before the user's."""
    handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)
    _put_first(parameter._post_accumulate_grad_hooks, handle.id)
    return handle


def accumulation_hooks(parameter: torch.Tensor) -> int:
    return len(parameter._post_accumulate_grad_hooks or ())


def first_after_step(optimizer: Any, hook: Callable[..., None]) -> RemovableHandle:
    """A step hook that runs before the user's."""
    handle: RemovableHandle = optimizer.register_step_post_hook(hook)
    _put_first(optimizer._optimizer_step_post_hooks, handle.id)
    return handle


# By name. Unlike named_children(), it lists a module as often as it occurs.
children: Callable[[torch.nn.Module], dict[str, torch.nn.Module | None]] = attrgetter("_modules")


def sparse_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values as they are. The public methods need them sorted and merged first."""
    return tensor._indices(), tensor._values()


def _put_first(hooks: dict[int, Any], first: int) -> None:
    """Not by move_to_end(), which autograd's C++ does not see."""
    for key in [key for key in hooks if key != first]:
        hooks[key] = hooks.pop(key)
