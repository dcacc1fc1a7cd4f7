"""All that a wrapped optimizer does beyond its own step."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from ringreduce import runtime
from ringreduce.collectives import control
from ringreduce.collectives.objects import allgather_object
from ringreduce.collectives.ops import ReduceOp
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.diagnostics import replicas
from ringreduce.process_sets import ProcessSet, global_process_set
from ringreduce.torch import fingerprints
from ringreduce.torch.functions import broadcast_optimizer_state, broadcast_parameters
from ringreduce.torch.gradient import Policy
from ringreduce.torch.hooks import Hooks
from ringreduce.torch.mpi_ops import allreduce, grouped_allreduce
from ringreduce.torch.reducer import Reducer

_hooks: dict[Coordinator, Hooks] = {}
_distributions: weakref.WeakSet[Distribution] = weakref.WeakSet()


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Distribution:
    """It lives as long as its optimizer, and takes its hooks with it."""

    def __init__(self, optimizer: Optimizer, policy: Policy, process_set: ProcessSet) -> None:
        self.optimizer: Any = weakref.ref(optimizer)
        self.policy = policy
        self.process_set = process_set
        self.hooks: Hooks | None = None  # None where this rank trains alone.
        self.steps = 0
        self.user_synchronized = False
        self._release: Callable[[], object] = lambda: None
        self._before_adasum: list[torch.Tensor] | None = None
        _distributions.add(self)

    def refresh(self, dormant: bool = False) -> Hooks | None:
        """Look afresh at the parameters, and at the job, which may have been started again."""
        if self.process_set.included() is False:
            return None
        coordinator = self.process_set.coordinator()
        if coordinator.group.size == 1 and runtime.current_job().settings.gpu_transport == "auto":
            return None
        parameters = [] if self.policy.op == ReduceOp.Adasum else parameters_of(self.optimizer())
        known = self.policy.parameters
        if self.hooks is None or self.hooks.reducer.coordinator is not coordinator:
            self._release()
            self.hooks = _hooks_of(coordinator)
            self.policy.number = self.policy.cleared_at = self.policy.stepped_after = 0
            self._release = weakref.finalize(self, self.hooks.release, self.policy)
            self.hooks.watch(self.policy, parameters, dormant)
        elif len(known) != len(parameters) or any(map(operator.is_not, known, parameters)):
            self.hooks.watch(self.policy, parameters, dormant)
        elif not self.policy.number:
            self.hooks.enrol(self.policy)
        return self.hooks

    def synchronize(self, stepping: bool) -> None:
        if (hooks := self.refresh()) and self.policy.op != ReduceOp.Adasum:
            hooks.check_usable()
            hooks.reducer.synchronize(self.policy, stepping, self.user_synchronized)

    def before_zero_grad(self) -> None:
        if hooks := self.refresh():
            hooks.reducer.clear(self.policy, stepped=False)

    def before_step(self, closure: Callable[[], Any] | None) -> Callable[[], Any] | None:
        """Return the closure to use."""
        if self.policy.op == ReduceOp.Adasum:
            if self.refresh():
                self._before_adasum = [each.detach().clone() for each in self._trainable()]
        elif closure is None:
            self.synchronize(stepping=True)
        else:
            return lambda: self._reduce_loss(closure())
        return closure

    def after_step(self) -> None:
        if self.hooks is None or not self.hooks.reducer.coordinator.open:
            return
        self.hooks.reducer.clear(self.policy, stepped=True)
        if self._before_adasum is not None:
            self._combine_updates(self._before_adasum)
            self._before_adasum = None
        self.steps += 1
        if replicas.is_due(self.steps):
            own = list(fingerprints.of_optimizer(self.optimizer(), self.policy.names))
            replicas.check(own, self.steps, self.hooks.reducer.coordinator)

    def catch_up(self, last_rank: int) -> None:
        """Collective, after join(): take over what the last rank did meanwhile."""
        self.policy.stepped_after = 0
        broadcast_parameters(parameters_of(self.optimizer()), last_rank)
        broadcast_optimizer_state(self.optimizer(), last_rank)
        if self.hooks:
            self.hooks.reducer.copy_gradients(self.policy, donating=runtime.rank() == last_rank)

    def _trainable(self) -> list[torch.Tensor]:
        return [each for each in parameters_of(self.optimizer()) if each.requires_grad]

    def _reduce_loss(self, loss: Any) -> Any:
        """So that a line search decides alike on every rank."""
        self.synchronize(stepping=True)
        if self.hooks is None or not isinstance(loss, torch.Tensor | float | int):
            return loss
        own = loss.detach() if isinstance(loss, torch.Tensor) else torch.tensor(loss, dtype=torch.float64)
        reduced = allreduce(own, name="the closure's loss", op=self.policy.op, process_set=self.process_set)
        return reduced if isinstance(loss, torch.Tensor) else reduced.item()

    @torch.no_grad()
    def _combine_updates(self, before: list[torch.Tensor]) -> None:
        """Adasum works on what each rank's optimizer made of its own gradients."""
        parameters = self._trainable()
        updates = grouped_allreduce(
            [parameter - start for parameter, start in zip(parameters, before, strict=True)],
            name="Adasum's updates",
            compression=self.policy.compression,
            op=ReduceOp.Adasum,
            process_set=self.process_set,
        )
        for parameter, start, update in zip(parameters, before, updates, strict=True):
            parameter.copy_(start.add_(update))


def _hooks_of(coordinator: Coordinator) -> Hooks:
    for closed in [each for each in _hooks if not each.open]:
        del _hooks[closed]
    if coordinator not in _hooks:
        _hooks[coordinator] = Hooks(Reducer(coordinator, runtime.current_job().settings.bucket_bytes))
    return _hooks[coordinator]


def _of_all_ranks() -> dict[int, Distribution]:
    hooks = _hooks.get(global_process_set.coordinator())
    return {
        each.policy.number: each
        for each in _distributions
        if hooks and each.hooks is hooks and each.policy.number
    }


@control.before_join.append
def _hand_over_local_gradients() -> None:
    for _, each in sorted(_of_all_ranks().items()):
        if each.hooks and not each.hooks.reducer.local.keys().isdisjoint(each.policy.gradients):
            each.synchronize(stepping=False)


@control.after_join.append
def _catch_up(last_rank: int) -> None:
    hooks = _hooks.get(global_process_set.coordinator())
    if hooks is None:
        return
    hooks.reducer.start_afresh()
    alive = _of_all_ranks()
    steps = allgather_object({number: each.steps for number, each in alive.items()}, "after join()")
    for number in sorted(set(alive).intersection(*steps)):  # The garbage collector may be ahead on some.
        alive[number].steps = steps[last_rank][number]
        alive[number].catch_up(last_rank)
