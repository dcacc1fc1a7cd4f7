"""One step, in which the user's optimizer sees only this rank's parts of the parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from ringreduce.collectives.broadcast import Publish
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.torch import internals
from ringreduce.torch.sharding.layout import Layout
from ringreduce.torch.sharding.optimizers import can_fuse
from ringreduce.torch.tensors import TENSORS, memory_order


class Step:
    """It works from inside the user's own step hooks, so that those see whole parameters."""

    def __init__(
        self,
        optimizer: Optimizer,
        parameters: list[torch.Tensor],
        coordinator: Coordinator,
        prepare: Callable[[], Layout | None],
    ) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self._coordinator, self._prepare = coordinator, prepare
        self._layout: Layout | None = None
        self._depth = 0  # A subclass's step() runs the hooks again when it calls its base's.
        self._groups: list[tuple[dict[str, Any], dict[str, Any]]] = []  # With what was replaced in each.
        self._rows: dict[torch.Tensor, torch.Tensor] = {}  # What stands in for a parameter that is cut.

    def run(self, original_step: Callable[[], Any]) -> Any:
        optimizer = self._optimizer
        with (
            optimizer.register_step_pre_hook(self._before),
            internals.first_after_step(optimizer, self._after),
        ):
            try:
                return original_step()
            finally:
                self._widen()

    def _before(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        if closure := args[1] if len(args) > 1 else kwargs.get("closure"):
            with torch.enable_grad():
                loss = closure()
            args, kwargs = (args[0], lambda: loss, *args[2:]), kwargs.copy()
            kwargs.pop("closure", None)
        self._layout = self._prepare()
        if self._layout:
            self._narrow(self._layout)
        return args, kwargs

    def _after(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth or not self._layout:
            return
        self._widen()
        pieces, owners = [], []
        for parameter in self._parameters:
            for part in self._layout.parts[parameter] if parameter.grad is not None else ():
                piece = part.of(parameter)
                pieces.append(piece if piece.is_contiguous() else piece.detach().permute(memory_order(piece)))
                owners.append(part.rank)
        request = Publish(TENSORS, self._coordinator.group, pieces, owners)
        self._coordinator.run(request, "a sharded optimizer's parameters")

    def _narrow(self, layout: Layout) -> None:
        state = self._optimizer.state
        for group in self._optimizer.param_groups:
            own = []
            for parameter in group["params"]:
                if parameter.grad is None or (part := layout.own(parameter)) is None:
                    continue
                if part.axis >= 0 and parameter not in self._rows:
                    rows = self._rows[parameter] = part.of(parameter)
                    rows.grad = part.of(parameter.grad)
                    if parameter in state:
                        state[rows] = state.pop(parameter)
                own.append(parameter if part.axis < 0 else self._rows[parameter])
            self._groups.append((group, replaced := {"params": group["params"]}))
            group["params"] = own
            if can_fuse(self._optimizer, group):
                replaced["fused"], group["fused"] = None, True

    def _widen(self) -> None:
        state = self._optimizer.state
        while self._groups:
            group, replaced = self._groups.pop()
            group.update(replaced)
        while self._rows:
            parameter, rows = self._rows.popitem()
            if rows in state:
                state[parameter] = state.pop(rows)
