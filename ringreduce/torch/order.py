"""An optimizer's state_dict() knows parameters by their place, which need not be the same everywhere."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def names_by_group(optimizer: Any) -> list[list[str]]:
    """From DistributedOptimizer's named_parameters. Without them, a parameter's name is its place."""
    names = optimizer._distribution.policy.names if hasattr(optimizer, "_distribution") else {}
    return [
        [names.get(id(each), str(place)) for place, each in enumerate(group["params"])]
        for group in optimizer.param_groups
    ]


def in_own_order(state: dict[str, Any], its_names: Sequence[list[str]], optimizer: Any) -> dict[str, Any]:
    """The state_dict() of an optimizer that may list the same parameters in another order."""
    for index, (theirs, own) in enumerate(zip(its_names, names_by_group(optimizer), strict=False)):
        if own != theirs and sorted(own) == sorted(theirs):
            groups = [dict(each) for each in state["param_groups"]]
            for key in groups[index].keys() & {"params", "param_names"}:
                by_name = dict(zip(theirs, groups[index][key], strict=True))
                groups[index][key] = [by_name[name] for name in own]
            state = {**state, "param_groups": groups}
    return state
