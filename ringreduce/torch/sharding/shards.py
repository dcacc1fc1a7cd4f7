"""One optimizer's state, which is whole after it is made or loaded, and sharded from the next step on."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ringreduce import runtime
from ringreduce._native import Buffer
from ringreduce.collectives import control
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.coordinator.request import Request
from ringreduce.coordinator.signature import Signature
from ringreduce.errors import MismatchError, RingreduceError
from ringreduce.torch.sharding.gathering import Gather, Gathered, State
from ringreduce.torch.sharding.layout import Layout
from ringreduce.torch.sharding.optimizers import ELEMENTS

_DIFFER = "The ranks have different states of a sharded optimizer."
_CURE = "Load the checkpoint on every rank, or call broadcast_optimizer_state() after loading it."


class _Agreement(Request):
    """The ranks have shares of one state. Being matched is all there is to it."""

    collective = "sharded step"

    def __init__(self, purpose: str = "") -> None:
        self.signature = Signature(self.collective, purpose=purpose, joinable=True)


control.stand_ins[_Agreement.collective] = lambda *_: _Agreement()


class Shards:
    def __init__(self, grain: str) -> None:
        self.grain = grain
        self.layout: Layout | None = None  # None while this rank has the whole state.
        self._gathered: Gathered | None = None

    def became_whole(self) -> None:
        self.layout = self._gathered = None

    def prepare(
        self, optimizer: Optimizer, parameters: Sequence[torch.Tensor], coordinator: Coordinator, label: str
    ) -> Layout | None:
        """Collective, before a step. None if this rank is to update everything."""
        group = coordinator.group
        if self.agree(optimizer, parameters, coordinator, label).short_handed:
            # A rank that has joined takes no steps, so the others need its share.
            self.gather(optimizer, coordinator, label, wanted=True)
            self.make_whole(optimizer)
            return None
        self._gathered = None
        layout = self.layout or Layout(group.rank, group.size, may_cut=self.grain == ELEMENTS)
        if not layout.still_fits() or any(each.get("differentiable") for each in optimizer.param_groups):
            raise ValueError(
                f"step() on rank {group.job_rank}: a sharded optimizer can neither be differentiable nor "
                "follow a parameter that changes its shape. Make a new optimizer, or leave shard=False."
            )
        state, dealt = optimizer.state, layout.parts
        new = [
            each for each in parameters if each not in dealt and (each.grad is not None or state.get(each))
        ]
        if new:
            _check_apart([*dealt, *new])
            layout.deal(list(dict.fromkeys(new)))
            for parameter in dict.fromkeys(new):
                _keep_own_rows(state, parameter, layout)
        self.layout = layout
        return layout

    def gather(self, optimizer: Optimizer, coordinator: Coordinator, label: str, wanted: bool) -> None:
        """Collective, once the ranks agree."""
        if self.layout:
            self._gathered = None  # Two copies may not fit.
            request = Gather(label, self.layout, optimizer.state, wanted)
            coordinator.run(request, label)
            self._gathered = request.result

    def whole_state(self, optimizer: Optimizer, on_devices: bool) -> State:
        if self.layout is None:
            return optimizer.state
        if self._gathered is None:
            raise RingreduceError(
                f"rank {runtime.rank() if runtime.is_initialized() else self.layout.rank} has only its share "
                "of this sharded optimizer's state. After the last step, call "
                "optimizer.consolidate_state_dict(to=RANK) on every rank; then that rank can save or copy it."
            )
        return self._gathered.on_devices() if on_devices else self._gathered.state

    def make_whole(self, optimizer: Optimizer) -> None:
        optimizer.state = self.whole_state(optimizer, on_devices=True)  # type: ignore[assignment]
        self.became_whole()

    def check_place(self, rank: int, ranks: int) -> None:
        if self.layout and (self.layout.rank, self.layout.ranks) != (rank, ranks):
            raise RingreduceError(
                f"rank {runtime.rank()}: the optimizer's state was sharded among {self.layout.ranks} ranks, "
                "which are no longer the ones that train. Save it before shutdown(), and load it afterwards."
            )

    def agree(
        self, optimizer: Optimizer, parameters: Sequence[torch.Tensor], coordinator: Coordinator, label: str
    ) -> Request:
        """Collective. The replica check cannot see that states differ: all ranks get the same weights."""
        self.check_place(coordinator.group.rank, coordinator.group.size)
        for last_try in (False, True):
            request = _Agreement("its share" if self.layout else _describe(optimizer.state, parameters))
            try:
                coordinator.run(request, label)
                break
            except MismatchError as error:
                if last_try:
                    raise MismatchError("\n".join([_DIFFER, *str(error).splitlines()[1:-1], _CURE])) from None
                if self._gathered:  # The others may have loaded what this rank gathered.
                    self.make_whole(optimizer)
        return request


def _describe(state: State, parameters: Sequence[torch.Tensor]) -> str:
    held = [state.get(each, {}) for each in parameters]
    samples = [(key, _sample(values[key])) for values in held for key in sorted(values, key=str)]
    digest = zlib.crc32(ascii(samples).encode())
    return f"the whole state of {sum(map(bool, held))} parameters, with the digest {digest:08x}"


def _sample(value: Any) -> Any:
    """Counters. Larger tensors may have been rounded differently by different processors."""
    if isinstance(value, torch.Tensor):
        return round(value.item().real) if value.numel() == 1 and value.isfinite() else tuple(value.shape)
    return value if isinstance(value, int) else None


def _keep_own_rows(state: State, parameter: torch.Tensor, layout: Layout) -> None:
    part = layout.own(parameter)
    if part is None:
        state.pop(parameter, None)
    elif part.axis >= 0 and parameter in state:
        state[parameter] = {
            key: part.of(value).clone()
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape
            else value
            for key, value in state[parameter].items()
        }


def _check_apart(parameters: list[torch.Tensor]) -> None:
    dense = [each for each in dict.fromkeys(parameters) if each.is_contiguous()]
    if Buffer([each.data_ptr() for each in dense], [each.nbytes for each in dense]).overlaps_itself():
        raise ValueError(
            f"rank {runtime.rank()}: two parameters of a sharded optimizer share their memory, so one rank's "
            "update would overwrite another's. Tie weights with one Parameter, or leave shard=False."
        )
