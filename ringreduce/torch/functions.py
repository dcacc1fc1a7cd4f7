"""Giving every rank the root's model and optimizer."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ringreduce.collectives.broadcast import Broadcast
from ringreduce.collectives.objects import allgather_object, broadcast_object
from ringreduce.errors import MismatchError, rank_table
from ringreduce.process_sets import ProcessSet, global_process_set
from ringreduce.torch.order import in_own_order, names_by_group
from ringreduce.torch.tensors import TENSORS

_OWN = ("params", "param_names")  # The keys of a parameter group that are not hyper-parameters.


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrite tensors with the root's: a state_dict(), named_parameters() or parameters()."""
    rank = process_set.coordinator().group.job_rank
    if not isinstance(params, Iterable) or isinstance(params, torch.Tensor | torch.nn.Module):
        raise ValueError(
            f"broadcast_parameters on rank {rank}: got a {type(params).__name__}. Pass a state_dict()."
        )
    entries = enumerate(params.items() if isinstance(params, Mapping) else params)
    pairs = (each if isinstance(each, tuple) else (f"number {index}", each) for index, each in entries)
    named = sorted(pairs, key=lambda pair: str(pair[0]))

    # Tied weights appear under several names. Other entries, such as extra state, cannot be overwritten.
    tensors = {_identity(value): (name, value) for name, value in named if isinstance(value, torch.Tensor)}
    others = {name: value for name, value in named if not isinstance(value, torch.Tensor)}
    try:
        names = f"names with the digest {zlib.crc32(ascii([name for name, _ in named]).encode()):08x}"
        _broadcast(
            [value for _, value in tensors.values()], root_rank, process_set, "broadcast_parameters", names
        )
    except MismatchError as error:
        raise MismatchError(_name_the_difference(dict(tensors.values()), process_set) or str(error)) from None
    if others:
        roots = broadcast_object(others, root_rank, "broadcast_parameters", process_set)
        if isinstance(params, dict):
            params.update(roots)


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int, model: Any = None, process_set: ProcessSet = global_process_set
) -> None:
    """Give every rank the root's state and hyper-parameters, without taking a step. `model` is not needed.

    A state that is sharded is one for all ranks already, and stays as it is.
    """
    if _overwrite_state(optimizer, root_rank, process_set):
        return
    is_root = process_set.coordinator().group.job_rank == root_rank
    tensors: list[torch.Tensor] = []

    def outline(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            return value
        tensors.append(value)
        return _Outline(tuple(value.shape), value.dtype, value.device.type)

    def fill(value: Any) -> Any:
        if not isinstance(value, _Outline):
            return value
        tensors.append(torch.empty(value.shape, dtype=value.dtype, device=value.device))
        return tensors[-1]

    # Tensors travel apart from the pickle: it would copy them, and name the root's own GPU.
    state = _map_leaves(optimizer.state_dict(), outline) if is_root else None
    names = names_by_group(optimizer)
    state, roots_names = broadcast_object((state, names), root_rank, "broadcast_optimizer_state", process_set)
    state = _map_leaves(state, fill) if not is_root else None
    _broadcast(tensors, root_rank, process_set, "broadcast_optimizer_state")
    if state is not None:
        optimizer.load_state_dict(in_own_order(state, roots_names, optimizer))


def _overwrite_state(optimizer: Any, root_rank: int, process_set: ProcessSet) -> bool:
    """Collective. Where the ranks' states are built alike, nothing need be made and loaded."""
    shards = optimizer._distribution.shards if hasattr(optimizer, "_distribution") else None
    sharded = bool(shards and shards.layout)
    own = sharded, _hyper_parameters(optimizer)
    root_is_sharded, roots = broadcast_object(own, root_rank, "broadcast_optimizer_state", process_set)
    if not root_is_sharded and not _overwrite_tensors(optimizer, sharded, root_rank, process_set):
        return False
    if process_set.coordinator().group.job_rank != root_rank:
        _set_hyper_parameters(optimizer, roots)
    return True


def _overwrite_tensors(optimizer: Any, sharded: bool, root_rank: int, process_set: ProcessSet) -> bool:
    """Collective. If any rank's state is built differently, it changes nothing and returns False."""
    held = [optimizer.state.get(each, {}) for group in optimizer.param_groups for each in group["params"]]
    values = [value for each in held for value in each.values()]
    plain = (
        not sharded
        and type(optimizer).__module__.startswith("torch.optim")  # Others may keep state elsewhere.
        and len(optimizer.state) == sum(map(bool, held))
        and all(type(each) is torch.Tensor and not each.is_sparse for each in values)
    )
    build = zlib.crc32(ascii((names_by_group(optimizer), list(map(list, held)))).encode()) if plain else None
    builds = set(allgather_object(build, "broadcast_optimizer_state", process_set))
    if None in builds or len(builds) > 1:
        return False
    try:
        _broadcast(values, root_rank, process_set, "broadcast_optimizer_state")
    except MismatchError:  # Dtypes or shapes differ.
        return False
    return True


def _hyper_parameters(optimizer: Optimizer) -> Any:
    """Each group's, with tensors on the CPU: a pickle would name the root's own GPU."""
    groups = [{key: group[key] for key in group if key not in _OWN} for group in optimizer.param_groups]
    return _map_leaves(groups, lambda each: each.cpu() if isinstance(each, torch.Tensor) else each)


def _set_hyper_parameters(optimizer: Optimizer, roots: list[dict[str, Any]]) -> None:
    """Tensors keep their identity, except where groups share one and the root's values differ."""
    written: set[torch.Tensor] = set()
    for group, values in zip(optimizer.param_groups, roots, strict=True):
        for key in group.keys() - values.keys() - set(_OWN):
            del group[key]
        for key, value in values.items():
            own = group.get(key)
            if not (isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor)):
                group[key] = value
            elif own not in written and (own.dtype, own.shape) == (value.dtype, value.shape):
                own.detach().copy_(value)
                written.add(own)
            elif own.dtype != value.dtype or not own.cpu().equal(value):
                group[key] = value.to(own.device)


class _Outline(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str


def _map_leaves(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_leaves(each, change) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(each, change) for each in value)
    return change(value)


def _identity(tensor: torch.Tensor) -> object:
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(
            "broadcast_parameters: a lazy module has no values yet. Run one batch through it first."
        )
    if tensor.layout is not torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _broadcast(
    tensors: list[torch.Tensor], root_rank: int, process_set: ProcessSet, name: str, purpose: str = ""
) -> None:
    coordinator = process_set.coordinator()
    request = Broadcast(TENSORS, coordinator.group, tensors, root_rank, in_place=True, purpose=purpose)
    coordinator.run(request, name)


def _name_the_difference(tensors: Mapping[Any, torch.Tensor], process_set: ProcessSet) -> str | None:
    """Collective. A mismatch counts tensors, but users know them by name."""
    own = {name: f"{each.dtype} {tuple(each.shape)} on {each.device.type}" for name, each in tensors.items()}
    everyones = allgather_object(own, "broadcast_parameters", process_set)
    for name in dict.fromkeys(name for theirs in everyones for name in theirs):
        said = [theirs.get(name, "missing") for theirs in everyones]
        if len(set(said)) > 1:
            rows = rank_table(zip(process_set.ranks or (), said, strict=True))
            cure = "Build the same model on every rank."
            return "\n".join([f"broadcast_parameters: the ranks disagree on {name!r}.", *rows, cure])
    return None
