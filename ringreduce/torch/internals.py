"""Every private name of PyTorch's that we lean on. tests/test_torch_internals.py fails if one changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# Differs for each call of backward(), re-entrant ones too.
current_backward: Callable[[], int] = torch._C._current_graph_task_id

# At the end of a backward(), the node of an outer backward() that called it; else None.
enclosing_node: Callable[[], Any] = torch._C._current_autograd_node

# Runs a function when the current backward() has finished. If that raises, the function is dropped.
at_end_of_backward: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)

_storage_users = torch._C._storage_Use_Count


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether another tensor uses this one's storage. The storage object asked is itself a user."""
    return _storage_users(tensor.untyped_storage()._cdata) > 2


def version(tensor: torch.Tensor) -> int:
    """Goes up with each change in place."""
    return tensor._version


def accumulation_hooks(parameter: torch.Tensor) -> int:
    return len(parameter._post_accumulate_grad_hooks or ())
