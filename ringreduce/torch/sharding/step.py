"""One step, in which the user's optimizer sees only this rank's parts of the parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from ringreduce.collectives.broadcast import Publish
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.coordinator.signature import Signature
from ringreduce.errors import MismatchError, RingreduceError
from ringreduce.torch import internals
from ringreduce.torch.sharding.layout import Layout, Part
from ringreduce.torch.sharding.optimizers import can_fuse
from ringreduce.torch.tensors import TENSORS, memory_order

_NAME = "a sharded optimizer's parameters"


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
        self._unpublished: list[tuple[torch.Tensor, Part]] | None = None
        self._depth = 0  # A subclass's step() runs the hooks again when it calls its base's.
        self._groups: list[tuple[dict[str, Any], dict[str, Any]]] = []  # With what was replaced in each.
        self._rows: dict[torch.Tensor, torch.Tensor] = {}  # What stands in for a parameter that is cut.
        self._places: dict[torch.Tensor, torch.Tensor] = {}  # Where its rows lie.

    def run(self, original_step: Callable[[], Any]) -> Any:
        optimizer = self._optimizer
        with (
            optimizer.register_step_pre_hook(self._before),
            internals.first_after_step(optimizer, self._after),
        ):
            try:
                return original_step()
            except Exception as error:  # Often only a parameter's owner meets it.
                self._publish(failure=f"{type(error).__name__}: {error}".splitlines()[0][:200])
                raise
            except KeyboardInterrupt:  # What the script saves now must have the other ranks' updates too.
                self._publish()
                raise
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
        if layout := self._prepare():
            stepped = [each for each in self._parameters if each.grad is not None]
            self._unpublished = [(each, part) for each in stepped for part in layout.parts[each]]
            self._narrow(layout)
        return args, kwargs

    def _after(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._publish()

    def _publish(self, failure: str = "") -> None:
        """After a failure too, so that the ranks keep the same weights, and all of them raise."""
        parts, self._unpublished = self._unpublished, None
        if parts is None:
            return
        self._widen()
        pieces = [part.of(parameter) for parameter, part in parts]
        pieces = [
            each if each.is_contiguous() else each.detach().permute(memory_order(each)) for each in pieces
        ]
        arguments = TENSORS, self._coordinator.group, pieces, [part.rank for _, part in parts]
        request, table = Publish(*arguments), []
        if failure:  # The others hear of it as a mismatch, which costs a step that works nothing.
            request.signature = Signature(Publish.collective, purpose=failure)
        try:
            self._coordinator.run(request, _NAME)
        except MismatchError as error:
            table = str(error).splitlines()[1:-1]
        if failure or table:
            self._coordinator.run(Publish(*arguments), _NAME)  # A true mismatch raises again.
        if table and not failure:
            rank = self._coordinator.group.job_rank
            first = f"step() on rank {rank}: the sharded optimizer raised on another rank."
            last = "See that rank's traceback. Only some parameters were updated, the same on every rank."
            raise RingreduceError("\n".join([first, *table, last]))

    def _narrow(self, layout: Layout) -> None:
        state = self._optimizer.state
        for group in self._optimizer.param_groups:
            own = []
            for parameter in group["params"]:
                if parameter.grad is None or (part := layout.own(parameter)) is None:
                    continue
                if part.axis >= 0 and parameter not in self._rows:
                    rows = self._rows[parameter] = part.of(parameter).requires_grad_(parameter.requires_grad)
                    self._places[parameter] = rows.detach()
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
            if (place := self._places[parameter]).data_ptr() != rows.data_ptr():  # It assigned to .data.
                place.copy_(rows.detach())
            if rows in state:
                state[parameter] = state.pop(rows)
