"""Putting the ranks' shares of an optimizer's state together again."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ringreduce._native import Buffer
from ringreduce.coordinator.request import Request
from ringreduce.coordinator.signature import Signature
from ringreduce.torch.sharding.layout import Layout
from ringreduce.transports.group import Group

State = dict[Any, Any]  # As in Optimizer.state.

_BATCH_BYTES = 64 << 20  # Of parameters. It bounds the memory of a rank that keeps nothing.


class Gathered(NamedTuple):
    """A copy of the whole state in the CPU's memory: a GPU may have room for its share only."""

    state: State
    from_gpu: set[tuple[int, Any]]  # The id() of a parameter, and a key of its state.

    def on_devices(self) -> State:
        placed = defaultdict(dict, self.state)
        for parameter, values in self.state.items():
            placed[parameter] = values.copy() if isinstance(parameter, torch.Tensor) else values
            for key in values if isinstance(parameter, torch.Tensor) else ():
                if (id(parameter), key) in self.from_gpu:
                    placed[parameter][key] = values[key].to(parameter.device)
        return placed


class _Outline(NamedTuple):
    """Stands for a tensor in a pickle, which would copy it twice."""

    like: torch.Tensor  # On the meta device.
    on_gpu: bool


class Gather(Request):
    """Its result is Gathered, if this rank wants that. A rank that has joined still gives its share."""

    collective = "consolidate_state_dict"

    def __init__(self, purpose: str, layout: Layout, state: State, wanted: bool) -> None:
        self.signature = Signature(self.collective, purpose=purpose, joinable=True)
        self._layout, self._state, self._wanted = layout, state, wanted

    @classmethod
    def run(cls, batch: Sequence[Gather], group: Group) -> None:
        (request,) = batch
        parameters = list(request._layout.parts)
        for device in {each.device for each in parameters if each.is_cuda}:
            torch.cuda.synchronize(device)  # This may be another thread, with another stream.
        others = {key: value for key, value in request._state.items() if key not in request._layout.parts}
        whole = Gathered(defaultdict(dict, others), set())
        some, size = [], 0
        for parameter in parameters:
            some.append(parameter)
            if (size := size + parameter.nbytes) >= _BATCH_BYTES or parameter is parameters[-1]:
                shares = request._exchange(some, group, whole.from_gpu)
                for each, by_rank in zip(some, shares, strict=True) if request._wanted else ():
                    if values := request._join(each, by_rank):
                        whole.state[each] = values
                some, size = [], 0
        request.result = whole if request._wanted else None

    def _exchange(
        self, parameters: list[torch.Tensor], group: Group, from_gpu: set[tuple[int, Any]]
    ) -> list[tuple[State, ...]]:
        """For each parameter, every rank's state."""
        own = [self._state.get(each, {}) for each in parameters]
        outlined = [{key: _outline(value) for key, value in values.items()} for values in own]
        everyones = list(map(pickle.loads, group.allgather_bytes(pickle.dumps(outlined))))
        parts = []
        for rank, theirs in enumerate(everyones):
            tensors = []
            for parameter, values, own_values in zip(parameters, theirs, own, strict=True):
                for key, outline in values.items():
                    if not isinstance(outline, _Outline):
                        continue
                    if outline.on_gpu:
                        from_gpu.add((id(parameter), key))
                    values[key] = outline.like
                    if outline.like.is_meta:
                        values[key] = torch.empty_like(outline.like, device="cpu")
                        tensors.append(
                            values[key].copy_(own_values[key]) if rank == group.rank else values[key]
                        )
            parts.append(Buffer([each.data_ptr() for each in tensors], [each.nbytes for each in tensors]))
        group.cpu.allgather(parts[group.rank], parts)
        return list(zip(*everyones, strict=True))

    def _join(self, parameter: torch.Tensor, by_rank: Sequence[State]) -> State:
        parts = self._layout.parts[parameter]
        first = parts[0]
        values = by_rank[first.rank]
        for key, value in values.items() if len(parts) > 1 else ():
            if isinstance(value, torch.Tensor) and value.shape == first.of(parameter).shape:
                rows = [by_rank[part.rank][key] for part in parts]
                if value.is_sparse:
                    values[key] = torch.cat(rows, first.axis)
                else:  # In the parameter's memory format, which fused kernels count on.
                    values[key] = torch.empty_like(parameter, dtype=value.dtype, device="cpu")
                    for part, each in zip(parts, rows, strict=True):
                        part.of(values[key]).copy_(each)
        return values


def _outline(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    # A sparse one travels as it is.
    return _Outline(value.cpu() if value.is_sparse else torch.empty_like(value, device="meta"), value.is_cuda)
