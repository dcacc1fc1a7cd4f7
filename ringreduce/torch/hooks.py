"""Follows autograd: which gradients have arrived, and when the outermost backward pass is over."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from ringreduce._native import note_arrival
from ringreduce.errors import RingreduceError
from ringreduce.torch import autotune, internals
from ringreduce.torch.buckets import Bucket
from ringreduce.torch.gradient import Gradient, Policy
from ringreduce.torch.internals import current_backward
from ringreduce.torch.reducer import Call, Reducer
from ringreduce.torch.roll_call import Answer

# How long an exception in backward() is held up so that the round can end at once, and not later.
_PATIENCE_AFTER_FAILURE = 3.0


class Hooks:
    """One for each process set, so that a parameter of several optimizers is reduced once."""

    def __init__(self, reducer: Reducer) -> None:
        self.reducer = reducer
        self._gradients = WeakIdKeyDictionary()
        self._policy_numbers = itertools.count(1)
        self._backward: int | None = None
        self._plain_backward: list[int] = []  # This pass, if the hooks need only note what arrives.
        self._hooked_after = False  # Until some pass is not plain, one hook for each parameter is enough.
        self._hooking = threading.Lock()
        self._local = reducer.local
        self._watched: set[Policy] = set()
        self._policies: list[Policy] = []  # Those that the current pass has reached.
        self._put_aside: list[Gradient] = []
        self._deferred: Bucket | None = None
        self._unconcluded: Call | None = None  # The roll call of a pass that raised.
        autotune.start(reducer)

    def watch(self, policy: Policy, parameters: list[torch.Tensor], dormant: bool) -> None:
        """Make these the policy's parameters. Unless it is dormant, every rank must do so."""
        self.release(policy)
        policy.parameters = parameters
        self._watched.add(policy)
        for parameter in parameters:
            if (gradient := self._gradients.get(parameter)) is None:
                gradient = self._gradients[parameter] = Gradient(parameter, policy)
            if not gradient.owners:
                self._attach(gradient, parameter)
            for owner in gradient.owners:
                policy.partners.add(owner)
                owner.partners.add(policy)
            gradient.owners.append(policy)
            gradient.policy = policy
            policy.gradients.append(gradient)
        if not dormant:
            self.reducer.forget_plan()
            self.enrol(policy)

    def enrol(self, policy: Policy) -> None:
        """Give out the numbers by which the ranks refer to a policy and its parameters."""
        policy.number = policy.number or next(self._policy_numbers)
        for gradient in policy.gradients:
            if gradient.number < 0:
                self.reducer.enrol(gradient)

    def release(self, policy: Policy) -> None:
        """The garbage collector may call this, so it changes no number and no bucket."""
        self._watched.discard(policy)
        for gradient in policy.gradients:
            gradient.owners.remove(policy)
            for owner in gradient.owners:
                gradient.policy = owner
                owner.partners.discard(policy)
            while not gradient.owners and gradient.hooks:
                gradient.hooks.pop().remove()
        policy.parameters, policy.gradients, policy.partners = [], [], set()

    def conclude_failed_pass(self) -> None:
        """Finish the round that the other ranks were too slow for when backward() raised."""
        if self._unconcluded is None:
            return
        call, self._unconcluded = self._unconcluded, None
        gradients = [each for each in self._gradients.values() if each.owners]
        grads = [each.parameter().grad for each in gradients]
        cleared = [grad is None or not grad.to_dense().any() for grad in grads]
        self.reducer.conclude(call)
        self._restore()
        for gradient, grad, was_cleared in zip(gradients, grads, cleared, strict=True):
            if was_cleared:
                gradient.parameter().grad = None if grad is None else torch.zeros_like(grad)

    def _attach(self, gradient: Gradient, parameter: torch.Tensor) -> None:
        if is_lazy(parameter):
            raise ValueError(
                f"DistributedOptimizer on rank {self.reducer.coordinator.group.job_rank}: {gradient.name} "
                "belongs to a lazy module and has no shape yet. Run one batch through the model first."
            )
        if not (parameter.is_floating_point() or parameter.is_complex()):
            return
        before = partial(
            note_arrival, current_backward, self._plain_backward, self._local, self._before, gradient
        )
        with _taking_hooks(parameter):
            gradient.hooks = [parameter.register_hook(torch.utils.hooks.unserializable_hook(before))]
        if self._hooked_after:
            self._attach_after(gradient, parameter)

    def _attach_after(self, gradient: Gradient, parameter: torch.Tensor) -> None:
        with _taking_hooks(parameter):
            gradient.hooks.append(
                internals.first_after_accumulation(parameter, partial(self._after, gradient))
            )

    def _hook_after(self) -> None:
        with self._hooking:  # Autograd has a thread for each device.
            for parameter, gradient in list(self._gradients.items()):
                if len(gradient.hooks) == 1:
                    self._attach_after(gradient, parameter)
            self._hooked_after = True

    def _before(self, gradient: Gradient) -> None:
        """Before accumulation, and also in autograd.grad(), which accumulates nothing."""
        if current_backward() != self._backward:
            self._enter()
        if self._deferred is not None:
            bucket, self._deferred = self._deferred, None
            self.reducer.launch_early(bucket)
        if gradient.policy.due is None:
            self._decide(gradient.policy)
            if self._is_plain(gradient.policy):
                self._plain_backward[:] = [current_backward()]
                self._local[gradient] = None
                return
        if not self._hooked_after:
            self._hook_after()
        grad = gradient.parameter().grad
        if grad is not None and self._is_reduced(gradient, grad) and gradient.policy.due:
            gradient.put_aside(gradient.parameter())
            self._put_aside.append(gradient)

    def _after(self, gradient: Gradient, parameter: torch.Tensor) -> None:
        self._local[gradient] = None
        if self._plain_backward:
            return
        gradient.policy.accumulated = True
        bucket = gradient.bucket
        # Waiting for the end of the pass would keep a second set of gradients in memory.
        if bucket is not None and (bucket.overlaps or gradient.set_aside is not None):
            self._arrive(gradient, bucket, parameter)

    def _arrive(self, gradient: Gradient, bucket: Bucket, parameter: torch.Tensor) -> None:
        if gradient.policy.due and parameter.grad is not None and not parameter.grad.is_sparse:
            bucket.arrived.add(gradient)
            if len(bucket.arrived) == len(bucket.gradients):
                if internals.accumulation_hooks(parameter) > 1:  # The user's may yet change the gradient.
                    self._deferred = bucket
                else:
                    self.reducer.launch_early(bucket)

    def _is_reduced(self, gradient: Gradient, grad: torch.Tensor) -> bool:
        if gradient in self.reducer.local:
            return False
        return grad is gradient.in_flight or not gradient.set_by_user(grad, gradient.policy, False)

    def _decide(self, policy: Policy) -> None:
        self._policies.append(policy)
        if not self.reducer.coordinator.open:  # After shutdown(), backward() is a local matter again.
            policy.due = False
            return
        if not policy.number:
            self.enrol(policy)
        self._look_back(policy)
        policy.due = any(each.wants_reduction(policy.passes + 1) for each in (policy, *policy.partners))
        # One .grad cannot hold both kinds, so a pass that adds to reduced gradients is reduced too.
        policy.due = policy.due or any(
            parameter.grad is not None and self._is_reduced(gradient, parameter.grad)
            for parameter, gradient in zip(policy.parameters, policy.gradients, strict=True)
        )

    def _is_plain(self, policy: Policy) -> bool:
        """One optimizer, no gradient to set aside, and nothing to send before the pass is over."""
        if len(self._watched) > 1 or self._local or self.reducer.overlaps:
            return False
        return not [parameter for parameter in policy.parameters if parameter.grad is not None]

    def _look_back(self, policy: Policy) -> None:
        """See what the user has done to the gradients since the last pass, by the model's zero_grad() too."""
        reducer = self.reducer
        if not reducer.local and reducer.rounds == policy.cleared_at:
            return
        dropped = []
        for parameter, gradient in zip(policy.parameters, policy.gradients, strict=True):
            if gradient not in reducer.local:
                if parameter.grad is None:
                    reducer.discard(gradient, policy)
            elif parameter.grad is None:
                dropped.append(gradient)
            else:  # Comparing values would make the host wait for a GPU.
                reducer.tampered |= gradient.tampered_with(by_values=parameter.is_cpu)
            gradient.sealed = False
        reducer.drop(dropped)

    def _enter(self, *_: Any) -> None:
        self.conclude_failed_pass()
        self._backward = current_backward()
        internals.at_end_of_backward(_Ending(self))

    def leave(self, failed: bool) -> None:
        node = internals.enclosing_node()
        if node is not None and (failed or self._enter_before(node.next_functions)):
            return  # Re-entrant checkpointing: the outer pass goes on.
        if self._plain_backward:
            self._plain_backward.clear()
            self._forget_unaccumulated()
            self._policies[0].accumulated = bool(self._local)
        policies, accumulated = self._policies, [each for each in self._policies if each.accumulated]
        self._backward, self._policies, self._deferred = None, [], None
        try:
            if any(policy.due for policy in accumulated):
                call = self.reducer.answer(Answer(in_backward=True, late=failed), wake=failed)
                if failed and not _is_done_soon(call):
                    self._postpone(call)
                else:
                    self.reducer.conclude(call)
            for policy in policies:
                policy.passes += policy.accumulated and not policy.due
                if self.reducer.local:
                    self._seal(policy)
        finally:
            for policy in policies:
                policy.due, policy.accumulated = None, False
            if self._unconcluded is None:
                self._restore()

    def _forget_unaccumulated(self) -> None:
        """autograd.grad() accumulates nothing. If a few others lack a gradient, the reducer drops them."""
        local = self._local
        if local and (not self._policies[0].due or next(iter(local)).parameter().grad is None):
            for gradient in [each for each in local if each.parameter().grad is None]:
                del local[gradient]

    def _restore(self) -> None:
        while self._put_aside:
            self._put_aside.pop().restore()

    def _postpone(self, call: Call) -> None:
        """The user will clear the gradients, and must not touch memory that is in flight."""
        self._unconcluded = call
        for gradient in self._gradients.values():
            held = gradient.set_aside if gradient.in_flight is None else gradient.in_flight
            if held is not None and gradient not in self.reducer.local:
                gradient.parameter().grad = held.clone()

    def _seal(self, policy: Policy) -> None:
        """So that step() can tell whether the user has changed what is still local."""
        local = [(each, each.parameter().grad) for each in policy.gradients if each in self.reducer.local]
        for index, (gradient, grad) in enumerate(local):
            if grad is not None:
                gradient.sealed = True
                gradient.remember(grad, with_values=index in (0, len(local) // 2, len(local) - 1))

    def _enter_before(self, edges: Any) -> bool:
        """Catch the outer pass at its next node, if it has one."""

        def once(_: Any) -> None:
            for handle in handles:
                handle.remove()
            self._enter()

        handles = [node.register_prehook(once) for node, _ in edges if node is not None]
        return bool(handles)


@contextlib.contextmanager
def _taking_hooks(parameter: torch.Tensor) -> Iterator[None]:
    """A frozen parameter takes no hooks, but keeps them for later."""
    trainable = parameter.requires_grad
    parameter.requires_grad = True  # Under vmap(), requires_grad_() raises.
    yield
    parameter.requires_grad = trainable


def _is_done_soon(call: Call) -> bool:
    deadline = time.monotonic() + _PATIENCE_AFTER_FAILURE
    while not call.request.done and time.monotonic() < deadline:
        time.sleep(0.001)
    return call.request.done


class _Ending:
    """Autograd calls it when a pass is over, and drops it uncalled when the pass raises."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks: Hooks | None = hooks

    def __call__(self, failed: bool = False) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks is not None:
            hooks.leave(failed)

    def __del__(self) -> None:
        with contextlib.suppress(RingreduceError):  # The pass's own exception is on its way.
            self(failed=True)
