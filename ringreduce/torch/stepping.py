"""What step(), synchronize() and zero_grad() ask of the reducer."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ringreduce._native import Buffer
from ringreduce.collectives.allreduce import Allreduce
from ringreduce.collectives.ops import ReduceOp
from ringreduce.torch import roll_call
from ringreduce.torch.autotune import tuners
from ringreduce.torch.gradient import Policy, in_doubt
from ringreduce.torch.reducer import DENSE, Reducer, layout_of
from ringreduce.torch.roll_call import Answer
from ringreduce.torch.sparse import Rows, reduce_gradients
from ringreduce.torch.tensors import TENSORS


def synchronize(
    reducer: Reducer, policy: Policy, stepping: bool, trust_user: bool, scaler_looked: bool
) -> None:
    """Reduce what is left, and answer the other ranks' rounds until they are here too."""
    _check_same_op(policy, reducer)
    if stepping and reducer.local:
        local = [each for each in policy.gradients if each in reducer.local]
        reducer.tampered |= any(scaler_looked or each.tampered_with(by_values=True) for each in local)
    _gather_assigned(reducer, policy, reducer.may_reduce_twice and not trust_user)
    due_before = {each.policy: each.policy.due for each in policy.gradients} if reducer.local else {}
    try:
        for each in due_before:
            each.due = True
        while True:
            own = Answer(
                in_step=stepping,
                optimizer=policy.number,
                stake=policy.stake if stepping and policy.stake > reducer.discarded else roll_call.NO_STAKE,
                late=reducer.last_missed > policy.stepped_after,
                donor=reducer.last_missed << 32 | reducer.coordinator.group.rank,
            )
            roll = reducer.reduce(own)
            if roll.least.in_step if stepping else not roll.most.in_backward:
                break
    finally:
        for each, due in due_before.items():  # A hook may step in the middle of a backward pass.
            each.due = due
    policy.passes = 0
    if stepping:
        reducer.drops, policy.stake, policy.stepped_after = 0, 0, reducer.rounds
        if roll.most.late:
            copy_gradients(reducer, policy, donating=roll.least.donor == own.donor)
        if tuners and reducer in tuners and roll.everyone_answered:
            tuners[reducer].stepped(policy)


def after_step(reducer: Reducer, policy: Policy) -> None:
    # An optimizer may change gradients in its step. They would then count as this rank's own, which
    # only an average over all ranks forgives.
    if policy.op != ReduceOp.Average or not reducer.may_reduce_twice:
        for parameter, gradient in zip(policy.parameters, policy.gradients, strict=True):
            if (grad := parameter.grad) is not None:
                gradient.after_step(grad)
    policy.passes, policy.cleared_at = 0, reducer.rounds


def before_zero_grad(reducer: Reducer, policy: Policy) -> None:
    if reducer.local:
        reducer.drop([each for each in policy.gradients if each in reducer.local])
    if reducer.rounds > policy.cleared_at:
        for gradient in policy.gradients:
            reducer.discard(gradient, policy)
    policy.passes, policy.stake, policy.cleared_at = 0, 0, reducer.rounds


def copy_gradients(reducer: Reducer, policy: Policy, donating: bool) -> None:
    """For ranks that waited in step() or join(), and so missed what the others did, such as clipping."""
    coordinator = reducer.coordinator
    layouts = np.array([layout_of(each.grad) if donating else 0 for each in policy.parameters], np.int32)
    roll_call.largest(layouts, coordinator)
    dense = []
    for parameter, layout in zip(policy.parameters, layouts.tolist(), strict=True):
        grad = parameter.grad
        if layout == DENSE:
            if grad is None or grad.is_sparse:
                grad = torch.zeros_like(parameter)
            elif not donating:
                grad.detach().zero_()
            dense.append(grad)
        elif layout:
            own = Rows(grad if donating else None, parameter, layout)
            (grad,) = reduce_gradients([own], ReduceOp.Sum, coordinator)
        parameter.grad = grad if layout else None
    request = Allreduce(TENSORS, coordinator.group, dense, ReduceOp.Sum, in_place=True)
    coordinator.run(request, "gradients for the ranks that ran fewer passes")
    for parameter, gradient in zip(policy.parameters, policy.gradients, strict=True):
        if parameter.grad is not None:
            gradient.reduced_at = reducer.rounds
            gradient.remember(parameter.grad)


def _gather_assigned(reducer: Reducer, policy: Policy, may_reduce_twice: bool) -> None:
    """Gradients that the user has set, and no backward pass, are this rank's own."""
    assigned: list[Any] = []
    for parameter, gradient in in_doubt(policy):
        if gradient not in reducer.local and gradient.set_by_user(parameter.grad, policy, may_reduce_twice):
            reducer.local[gradient] = None
            assigned += [] if parameter.grad.is_sparse else [parameter]
    if not assigned:
        return
    # autograd.grad() may return one tensor twice, or an expanded one. Views of a flat buffer must stay.
    memory = Buffer([each.grad.data_ptr() for each in assigned], [each.grad.nbytes for each in assigned])
    overlapping = memory.overlaps_itself()
    for parameter in assigned:
        if overlapping or 0 in parameter.grad.stride():
            parameter.grad = parameter.grad.clone()


def _check_same_op(policy: Policy, reducer: Reducer) -> None:
    for gradient in policy.gradients if policy.partners else ():
        if gradient.policy.op != policy.op and gradient.parameter().grad is not None:
            ops = " and ".join(ReduceOp(each.op).name for each in (policy, gradient.policy))
            raise ValueError(
                f"step() on rank {reducer.coordinator.group.job_rank}: {gradient.name} belongs to optimizers "
                f"with op={ops}, but has one gradient. Give them the same op, or delete the one not in use."
            )
