"""Which optimizers can be sharded, and how finely."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

ELEMENTS, PARAMETERS = "elements", "parameters"

# What each updates without a look at the rest.
_INDEPENDENT = {
    **dict.fromkeys(("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam"), ELEMENTS),
    **dict.fromkeys(("RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"), ELEMENTS),
    **dict.fromkeys(("Adafactor", "Muon"), PARAMETERS),
}
_KNOWN = {
    getattr(torch.optim, name): grain for name, grain in _INDEPENDENT.items() if name in dir(torch.optim)
}


def grain_of(original: type[Optimizer], shard: object, rank: int) -> str:
    """ELEMENTS or PARAMETERS. A subclass counts as unknown, since any method may couple the updates."""
    known = _KNOWN.get(original)
    subject = f"rank {rank}: {original.__name__} cannot be sharded"
    if shard is not True and shard not in (ELEMENTS, PARAMETERS):
        raise ValueError(
            f"rank {rank}: shard must be True, False, 'elements' or 'parameters', not {shard!r}."
        )
    if issubclass(original, torch.optim.LBFGS):
        raise ValueError(f"{subject}: each of its updates depends on all parameters. Leave shard=False.")
    if shard == ELEMENTS and known == PARAMETERS:
        raise ValueError(f"{subject} by elements: it updates a parameter as a whole. Pass shard=True.")
    if isinstance(shard, str):
        return shard
    if known is None:
        raise ValueError(
            f"{subject} unasked, because its update of one parameter may depend on the others. If it does "
            "not, pass shard='parameters'; if each element is updated on its own, shard='elements'."
        )
    return known


def can_fuse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether the user has left the kernel open, and PyTorch's fused Adam is safe for these parameters.

    On the CPU it makes one pass over memory where the default makes eight, but PyTorch never picks it.
    """
    if type(optimizer).__bases__[1] not in (torch.optim.Adam, torch.optim.AdamW) or group["capturable"]:
        return False
    if group["fused"] is not None or group["foreach"] is not None:
        return False
    if not all(isinstance(each, float | int) for each in (group["lr"], *group["betas"])):
        return False
    # It takes all its tensors to have one shape and to lie alike in memory, and does not check.
    return all(
        each.is_cpu
        and each.dtype in (torch.float32, torch.float64)
        and not each.grad.is_sparse
        and each.is_contiguous()
        and all(
            other.shape == each.shape and other.is_contiguous()
            for key, other in (("grad", each.grad), *optimizer.state.get(each, {}).items())
            if key != "step"
        )
        for each in group["params"]
    )
