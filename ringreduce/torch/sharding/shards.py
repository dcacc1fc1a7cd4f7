"""One optimizer's state, which is whole after it is made or loaded, and sharded from the next step on."""

from __future__ import annotations

import zlib
from collections import deque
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
_TO_EDIT = (
    "To edit optimizer.state, first make it whole on every rank: consolidate_state_dict(to=None), then "
    "load_state_dict(state_dict())."
)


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
        state = optimizer.state
        if new := [each for each in layout.undealt(parameters) if each.grad is not None or state.get(each)]:
            _check_apart([*layout.parts, *new])
            layout.deal(new)
        for parameter in (*new, *layout.cut):  # The user may have assigned a whole state since.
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
            undealt = self.layout.undealt(parameters) if self.layout else parameters
            misfit = self._misfit(optimizer.state, undealt)
            request = _Agreement(misfit or self._describe(optimizer.state, undealt))
            try:
                coordinator.run(request, label)
                break
            except MismatchError as error:
                if last_try and not misfit:
                    table = str(error).splitlines()[1:-1]
                    raise MismatchError("\n".join([_DIFFER, *table, _CURE, _TO_EDIT])) from None
                if self._gathered and not last_try:  # The others may have loaded what this rank gathered.
                    self.make_whole(optimizer)
        if misfit:
            raise ValueError(
                f"rank {runtime.rank()}: a sharded optimizer has {misfit}. If the optimizer keeps it so, "
                f"pass shard='parameters'. {_TO_EDIT}"
            )
        if self.layout and not request.short_handed:  # A rank that has joined cannot do the same.
            self.layout.follow(parameters)
        return request

    def _describe(self, state: State, undealt: Sequence[torch.Tensor]) -> str:
        held = [values for values in map(state.get, undealt) if values]
        if self.layout and not held:
            return "its share"
        samples = [(key, _sample(values[key])) for values in held for key in sorted(values, key=str)]
        digest = zlib.crc32(ascii(samples).encode())
        whole = f"the whole state of {len(held)} parameters, with the digest {digest:08x}"
        return f"its share, and {whole}" if self.layout else whole

    def _misfit(self, state: State, undealt: Sequence[torch.Tensor]) -> str:
        """State that can neither be cut into rows nor joined again. A fused kernel would not notice."""
        layout = self.layout if self.layout and self.layout.still_fits() else None
        for parameter in (*undealt, *(layout.cut if layout else ())) if self.grain == ELEMENTS else ():
            part = layout.own(parameter) if layout else None
            shapes = parameter.shape, (part.of(parameter) if part else parameter).shape
            for key, value in state.get(parameter, {}).items():
                if _has_elements(value) and getattr(value, "shape", None) not in shapes:
                    return f"a state {key!r} that is no tensor of its parameter's shape, {tuple(shapes[0])}"
        return ""


def _has_elements(value: Any) -> bool:
    if isinstance(value, list | tuple | deque | dict):
        return any(map(_has_elements, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor) and value.numel() > 1


def _sample(value: Any) -> Any:
    """Counters. Larger tensors may have been rounded differently by different processors."""
    if isinstance(value, torch.Tensor):
        return round(value.item().real) if value.numel() == 1 and value.isfinite() else tuple(value.shape)
    return value if isinstance(value, int) else None


def _keep_own_rows(state: State, parameter: torch.Tensor, layout: Layout) -> None:
    part = layout.own(parameter)
    if part is None:
        state.pop(parameter, None)
    elif part.axis >= 0 and (values := state.get(parameter)):
        whole = [key for key, value in values.items() if getattr(value, "shape", None) == parameter.shape]
        if whole:
            state[parameter] = {**values, **{key: part.of(values[key]).clone() for key in whole}}


def _span(tensor: torch.Tensor) -> int:
    """The bytes from its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _check_apart(parameters: list[torch.Tensor]) -> None:
    if Buffer([each.data_ptr() for each in parameters], list(map(_span, parameters))).overlaps_itself():
        raise ValueError(
            f"rank {runtime.rank()}: two parameters of a sharded optimizer share their memory, so one rank's "
            "update would overwrite another's. Tie weights with one Parameter, or leave shard=False."
        )
