"""All that a wrapped optimizer does beyond its own step."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ringreduce import runtime
from ringreduce.collectives import control
from ringreduce.collectives.objects import allgather_object
from ringreduce.collectives.ops import ReduceOp
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.coordinator.request import Request
from ringreduce.coordinator.signature import Signature
from ringreduce.diagnostics import replicas
from ringreduce.process_sets import ProcessSet
from ringreduce.torch import fingerprints, heap, stepping
from ringreduce.torch.functions import broadcast_optimizer_state, broadcast_parameters
from ringreduce.torch.gradient import Policy
from ringreduce.torch.hooks import Hooks
from ringreduce.torch.mpi_ops import allreduce, grouped_allreduce
from ringreduce.torch.reducer import Reducer
from ringreduce.torch.sharding.gathering import Gather
from ringreduce.torch.sharding.layout import Layout
from ringreduce.torch.sharding.shards import Shards
from ringreduce.torch.sharding.step import Step

_hooks: dict[Coordinator, Hooks] = {}
_distributions: weakref.WeakSet[Distribution] = weakref.WeakSet()


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Distribution:
    """It lives as long as its optimizer, and takes its hooks with it."""

    def __init__(
        self, optimizer: Optimizer, policy: Policy, process_set: ProcessSet, shards: Shards | None
    ) -> None:
        self.optimizer: Any = weakref.ref(optimizer)
        self.policy = policy
        self.process_set = process_set
        self.shards = shards
        self.hooks: Hooks | None = None  # None where this rank trains alone.
        self._steps = self._steps_since_join = 0
        self._listed: list[torch.Tensor] = []  # In the optimizer's order.
        self.user_synchronized = False
        self._release: Callable[[], object] = lambda: None
        self._before_adasum: list[torch.Tensor] | None = None
        _distributions.add(self)
        weakref.finalize(self, policy.feedback.memories.clear)  # Parameters keep the policy alive.

    def refresh(self, dormant: bool = False) -> Hooks | None:
        """Look afresh at the parameters, and at the job, which may have been started again.

        A copy stays `dormant`, unknown to the other ranks, until it is trained with.
        """
        if self.process_set.included() is False:
            return None
        coordinator = self.process_set.coordinator()
        if coordinator.group.size == 1 and runtime.current_job().settings.gpu_transport == "auto":
            return None
        listed = parameters_of(self.optimizer())
        if self.hooks is None or self.hooks.reducer.coordinator is not coordinator:
            self._release()
            self.hooks, self._listed = _hooks_of(coordinator), []
            self.policy.number = self.policy.stake = 0
            self.policy.cleared_at = self.policy.stepped_after = self.hooks.reducer.rounds
            self._release = weakref.finalize(self, self.hooks.release, self.policy)
        self.hooks.conclude_failed_pass()
        if len(listed) != len(self._listed) or any(map(operator.is_not, listed, self._listed)):
            self._listed = listed
            watched = [] if self.policy.op == ReduceOp.Adasum else self._in_common_order()
            self.hooks.watch(self.policy, watched, dormant)
            heap.keep_room_for(each for each in watched if each.requires_grad)
        elif not self.policy.number and not dormant:
            self.hooks.enrol(self.policy)
        return self.hooks

    def synchronize(self, at_step: bool) -> None:
        if (hooks := self.refresh()) and self.policy.op != ReduceOp.Adasum:
            # GradScaler leaves a fused optimizer its verdict, and the gradients as they are.
            scaler_looked = getattr(self.optimizer(), "found_inf", None) is not None
            stepping.synchronize(hooks.reducer, self.policy, at_step, self.user_synchronized, scaler_looked)

    def before_zero_grad(self) -> None:
        if runtime.is_initialized() and (hooks := self.refresh(dormant=not self.policy.number)):
            stepping.before_zero_grad(hooks.reducer, self.policy)

    def before_step(self, closure: Callable[[], Any] | None) -> Callable[[], Any] | None:
        """Return the closure to use."""
        if self.policy.op == ReduceOp.Adasum:
            if self.refresh():
                self._before_adasum = [each.detach().clone() for each in self._trainable()]
        elif closure is None:
            self.synchronize(at_step=True)
        else:
            return lambda: self._reduce_loss(closure())
        return closure

    def step_on_shards(self, original_step: Callable[[], Any]) -> Any:
        assert self.shards is not None
        if (hooks := self.refresh()) is None:
            self.shards.check_place(rank=0, ranks=1)
            return original_step()
        optimizer, parameters, coordinator = (
            self.optimizer(),
            self._in_common_order(),
            hooks.reducer.coordinator,
        )

        def prepare() -> Layout | None:
            assert self.shards is not None
            layout = self.shards.prepare(optimizer, parameters, coordinator, self.label)
            self._check_replicas(coordinator)  # After the step they are alike, right or wrong.
            return layout

        return Step(optimizer, parameters, coordinator, prepare).run(original_step)

    def consolidate(self, wanted: bool) -> None:
        if self.shards and (hooks := self.refresh()):
            optimizer, coordinator = self.optimizer(), hooks.reducer.coordinator
            self.shards.agree(optimizer, self._in_common_order(), coordinator, self.label)
            self.shards.gather(optimizer, coordinator, self.label, wanted)

    @property
    def label(self) -> str:
        return f"optimizer {self.policy.number}"

    def after_step(self) -> None:
        if self.hooks is None or not self.hooks.reducer.coordinator.open:
            return
        stepping.after_step(self.hooks.reducer, self.policy)
        if self._before_adasum is not None:
            self._combine_updates(self._before_adasum)
            self._before_adasum = None
        if not self.shards:
            self._check_replicas(self.hooks.reducer.coordinator)

    def _check_replicas(self, coordinator: Coordinator) -> None:
        """Once a step."""
        self._steps += 1
        self._steps_since_join += 1
        if replicas.is_due(self._steps_since_join):
            parameters, names = self._in_common_order(), self.policy.names
            own = list(fingerprints.of_optimizer(self.optimizer(), parameters, names))
            own += fingerprints.of_gradients(parameters, names) if self.shards else ()
            replicas.check(own, self._steps, coordinator)

    def catch_up(self, reducer: Reducer, last_rank: int) -> None:
        """Collective, after join(): take over what the last rank did meanwhile."""
        self._steps_since_join = self.policy.stake = 0
        broadcast_parameters(self._in_common_order(), last_rank, self.process_set)
        broadcast_optimizer_state(self.optimizer(), last_rank, process_set=self.process_set)
        stepping.copy_gradients(reducer, self.policy, donating=runtime.rank() == last_rank)

    def _in_common_order(self) -> list[torch.Tensor]:
        """By name, since an optimizer built from a set has another order on each rank."""
        return sorted(self._listed, key=lambda each: self.policy.names.get(id(each), ""))

    def _trainable(self) -> list[torch.Tensor]:
        return [each for each in self._in_common_order() if each.requires_grad]

    def _reduce_loss(self, loss: Any) -> Any:
        """So that a line search decides alike on every rank, also one that had no data."""
        self.synchronize(at_step=True)
        if self.hooks is None:
            return loss
        is_tensor = isinstance(loss, torch.Tensor) and loss.numel() == 1
        is_number = is_tensor or isinstance(loss, float | int)
        own = [1, loss.item() if is_tensor else loss] if is_number else [0, 0]
        anyones, reduced = allreduce(
            torch.tensor(own, dtype=torch.float64, device="cpu"),
            name="the closure's loss",
            op=self.policy.op,
            process_set=self.process_set,
        ).tolist()
        if is_tensor:
            return loss.new_full(loss.shape, reduced)
        return reduced if anyones and (is_number or loss is None) else loss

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


def _enrolled(hooks: Hooks) -> dict[int, Any]:
    """The optimizers by number. While the caller holds them, the garbage collector cannot take one."""
    found = {each.policy.number: each.optimizer() for each in _distributions if each.hooks is hooks}
    return {number: optimizer for number, optimizer in found.items() if number and optimizer is not None}


def _give_share(signature: Signature, process_set: ProcessSet) -> Request:
    enrolled = _enrolled(_hooks[process_set.coordinator()]).values()
    (asked,) = [each for each in enrolled if each._distribution.label == signature.purpose]
    return Gather(signature.purpose, asked._distribution.shards.layout, asked.state, wanted=False)


control.stand_ins[Gather.collective] = _give_share


@control.before_join.append
def _hand_over_local_gradients() -> None:
    for hooks in [hooks for coordinator, hooks in _hooks.items() if coordinator.open]:
        hooks.conclude_failed_pass()
        for _, optimizer in sorted(_enrolled(hooks).items()):
            if not hooks.reducer.local.keys().isdisjoint(optimizer._distribution.policy.gradients):
                optimizer._distribution.synchronize(at_step=False)


@control.after_join.append
def _catch_up(last_ranks: Mapping[ProcessSet, int]) -> None:
    for process_set, last_rank in last_ranks.items():
        if hooks := _hooks.get(process_set.coordinator()):
            alive = _enrolled(hooks)
            everyones = allgather_object((hooks.reducer.rounds, set(alive)), "after join()", process_set)
            hooks.reducer.start_afresh(max(rounds for rounds, _ in everyones))
            # The garbage collector may be ahead on some ranks.
            for number in sorted(set.intersection(*(numbers for _, numbers in everyones))):
                alive[number]._distribution.catch_up(hooks.reducer, last_rank)
