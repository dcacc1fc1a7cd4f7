"""Reduces the gradients of all optimizers on one process set, a round at a time.

A round is a roll call and the buckets that it calls for. Every rank takes part in every round,
from the end of a backward pass, from synchronize() or from step(), so ranks may differ in how many
passes they run and in which parameters they use.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np
import torch

from ringreduce.collectives.allreduce import Allreduce
from ringreduce.collectives.ops import ReduceOp
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.errors import MismatchError
from ringreduce.torch import buckets, roll_call
from ringreduce.torch.buckets import Bucket
from ringreduce.torch.gradient import Gradient, Policy
from ringreduce.torch.roll_call import Answer, Roll
from ringreduce.torch.sparse import reduce_gradient
from ringreduce.torch.tensors import TENSORS

Caller = Callable[[Answer, Coordinator], Roll]

_DENSE = 100  # As a layout: above any sparse_dim(), so that it wins where the ranks differ.


class Reducer:
    def __init__(self, coordinator: Coordinator, bucket_bytes: int) -> None:
        self.coordinator = coordinator
        self._bucket_bytes = bucket_bytes
        self.by_number: weakref.WeakValueDictionary[int, Gradient] = weakref.WeakValueDictionary()
        self.known = 0
        self.local: dict[Gradient, None] = {}  # Those whose .grad is this rank's own, in order of arrival.
        self.may_reduce_twice = True  # Not while a rank has joined: the average would shrink.
        self._buckets: list[Bucket] = []
        self._in_flight: deque[Bucket] = deque()
        self._sent: list[Gradient] = []  # In this round.
        self._launching = threading.Lock()  # Autograd has a thread for each device.
        self._round = 1  # Also counts step() and zero_grad(), so it may differ between ranks.
        self._rounds_run = 0  # This one does not.
        self._last_missed = 0  # The last of those that found this rank already in step().
        self._discards = self._drops = 0

    def forget_plan(self) -> None:
        for bucket in self._buckets:
            for gradient in bucket.gradients:
                gradient.bucket = None
        self._buckets = []

    def start_afresh(self) -> None:
        self.forget_plan()
        self.may_reduce_twice, self._discards, self._drops = True, 0, 0
        self._rounds_run = self._last_missed = 0

    def launch_early(self, bucket: Bucket) -> None:
        """During backward. The last bucket waits for the roll call, which saves waking the thread."""
        if not bucket.launched and bucket is not self._buckets[-1]:
            with self._launching:
                self._launch(bucket, bucket.gradients, wake=True)
                while self._in_flight and self._in_flight[0].can_land_for_free:
                    self._land()

    def reduce(self, own: Answer, call: Caller = roll_call.call) -> Roll:
        """Take part in one round, offering the gradients of the policies that are due."""
        while True:
            offered, again = self._offer(own)
            numbers = tuple(sorted([gradient.number for gradient in (*self._sent, *offered)]))
            answer = own._replace(
                known=self.known,
                offer=hash(numbers) >> 2 | 1 if numbers else 0,
                unplanned=any(each.bucket is None or each.parameter().grad.is_sparse for each in offered),
                again=again,
                discards=self._discards,
                drops=self._drops,
            )
            roll = call(answer, self.coordinator)
            roll.check_parameters(self.coordinator.group.job_rank, self.known)
            if roll.most.offer or roll.least.offer:
                agreed = roll.most.offer == roll.least.offer and not roll.most.unplanned
                dense, sparse = (offered, {}) if agreed else self._census(offered)
                self._finish_round(dense, sparse, own, roll)
            if not roll.most.again:
                if problem := roll.disagreement(self.coordinator.group.job_rank):
                    self._discards = self._drops = 0
                    raise MismatchError(problem)
                return roll

    def synchronize(self, policy: Policy, stepping: bool, trust_user: bool) -> None:
        """Reduce what is left, and answer the other ranks' rounds until they are here too."""
        rank = self.coordinator.group.job_rank
        tampered = self._gather_leftovers(policy, trust_user) and stepping
        while True:
            due = {gradient.policy for gradient in policy.gradients} if self.local else set()
            for each in due:
                each.due = True
            own = Answer(
                in_step=stepping,
                optimizer=policy.number,
                tampered=rank + 1 if tampered else 0,
                late=self._last_missed > policy.stepped_after,
                donor=self._last_missed << 32 | rank,
            )
            try:
                roll = self.reduce(own)
            finally:
                for each in due:
                    each.due = None
            if roll.least.in_step if stepping else not roll.most.in_backward:
                break
        policy.passes = 0
        if stepping:
            self._discards, self._drops, policy.stepped_after = 0, 0, self._rounds_run
            if roll.most.late:
                self.copy_gradients(policy, donating=roll.least.donor == own.donor)

    def clear(self, policy: Policy, stepped: bool) -> None:
        """After step(), or before zero_grad()."""
        if stepped:
            for parameter, gradient in zip(policy.parameters, policy.gradients, strict=True):
                if parameter.grad is not None:
                    gradient.remember(parameter.grad)  # Clipped or not, it is the same on every rank.
        else:
            self._drop([each for each in self.local if policy in each.owners])
            self._discards += any(each.reduced_at > policy.cleared_at for each in policy.gradients)
        policy.passes, policy.cleared_at = 0, self._round
        self._round += 1

    def copy_gradients(self, policy: Policy, donating: bool) -> None:
        """For ranks that waited in step() or join(), and so missed what the others did, such as clipping."""
        layouts = np.array([_layout(each.grad) if donating else 0 for each in policy.parameters], np.int32)
        roll_call.largest(layouts, self.coordinator)
        dense = []
        for parameter, gradient, layout in zip(
            policy.parameters, policy.gradients, layouts.tolist(), strict=True
        ):
            grad = parameter.grad if donating else None
            if layout == _DENSE:
                dense.append(grad := torch.zeros_like(parameter) if grad is None else grad)
            elif layout:
                grad = reduce_gradient(grad, parameter, layout, ReduceOp.Sum, self.coordinator)
            parameter.grad = grad
            if grad is not None:
                gradient.reduced_at = self._round
                gradient.remember(grad)
        request = Allreduce(TENSORS, self.coordinator.group, dense, ReduceOp.Sum, in_place=True)
        self.coordinator.run(request, "gradients for the ranks that ran fewer passes")

    def drop_local(self, policy: Policy) -> None:
        """Forget the policy's local gradients that have been set to None."""
        self._drop(
            [each for each in policy.gradients if each in self.local and each.parameter().grad is None]
        )

    def _drop(self, gradients: list[Gradient]) -> None:
        self._drops += bool(gradients)
        for gradient in gradients:
            del self.local[gradient]

    def _gather_leftovers(self, policy: Policy, trust_user: bool) -> bool:
        """Note the gradients that the user set. Return whether any unreduced one was changed."""
        tampered = False
        may_reduce_twice = self.may_reduce_twice and not trust_user
        for parameter, gradient in zip(policy.parameters, policy.gradients, strict=True):
            grad = parameter.grad
            if grad is None:
                continue
            if gradient in self.local:
                tampered = tampered or (gradient.changed(grad) and bool(grad.to_dense().any()))
            elif gradient.set_by_user(grad, policy, may_reduce_twice):
                if not gradient.is_remembered(grad):
                    gradient.own_its_memory(parameter)
                self.local[gradient] = None
        return tampered

    def _offer(self, own: Answer) -> tuple[list[Gradient], bool]:
        """The gradients that can still go in this round, and whether there are some that cannot."""
        for bucket in self._buckets if own.in_backward else ():
            if not bucket.launched and len(bucket.arrived) == len(bucket.gradients):
                self._launch(bucket, bucket.gradients, wake=False)
        offered, again = [], False
        for gradient in list(self.local):
            parameter = gradient.parameter()
            if parameter is None or parameter.grad is None:
                del self.local[gradient]
            elif gradient.bucket is not None and gradient.bucket.launched:
                again = True
            elif gradient.policy.due:
                offered.append(gradient)
        return offered, again

    def _census(self, offered: list[Gradient]) -> tuple[list[Gradient], dict[Gradient, int]]:
        """What any rank holds for a policy that is due on any rank. Plans buckets for what is new.

        The dense gradients come first, then those that are sparse everywhere, with their sparse_dim().
        """
        arrival, due, layout = table = np.zeros((3, self.known), np.int32)
        held = [gradient.number for gradient in (*self._sent, *self.local)]
        arrival[held] = np.arange(1, len(held) + 1)
        due[[gradient.number for gradient in (*self._sent, *offered)]] = 1
        layout[held] = [_DENSE] * len(self._sent) + [_layout(each.parameter().grad) for each in self.local]
        roll_call.largest(table, self.coordinator)
        policies = {self.by_number[number].policy for number in np.flatnonzero(due).tolist()}
        numbers = sorted(np.flatnonzero(arrival).tolist(), key=arrival.__getitem__)
        used = [each for number in numbers if (each := self.by_number[number]).policy in policies]
        dense = [each for each in used if layout[each.number] == _DENSE]
        self._buckets += buckets.plan((each for each in dense if each.bucket is None), self._bucket_bytes)
        return dense, {each: int(layout[each.number]) for each in used if layout[each.number] != _DENSE}

    def _finish_round(
        self, dense: list[Gradient], sparse: dict[Gradient, int], own: Answer, roll: Roll
    ) -> None:
        wanted = set(dense)
        for bucket in self._buckets:
            if not bucket.launched and (members := [each for each in bucket.gradients if each in wanted]):
                self._launch(bucket, members, wake=False)
        try:
            while self._in_flight:
                self._land()
            for gradient, dims in sparse.items():
                own_rows, parameter = self._take(gradient), gradient.parameter()
                self._accept(
                    gradient, reduce_gradient(own_rows, parameter, dims, gradient.policy.op, self.coordinator)
                )
        finally:
            self._rounds_run += 1
            if own.late if own.in_backward else own.in_step and not roll.least.in_step:
                self._last_missed = self._rounds_run
            launched = (bucket.gradients[0] for bucket in self._buckets if bucket.launched)
            for policy in {each.policy for each in (*launched, *sparse)}:
                policy.passes = 0
            for bucket in self._buckets:
                bucket.launched = False
                bucket.arrived.clear()
            self._sent = []
            self._round += 1
            self.may_reduce_twice = roll.everyone_answered

    def _launch(self, bucket: Bucket, members: list[Gradient], wake: bool) -> None:
        for gradient in members:
            own = self._take(gradient)
            if own is None:
                own = torch.zeros_like(gradient.parameter())
            gradient.in_flight = own.to_dense() if own.is_sparse else own
        bucket.launch(members, self.coordinator, wake)
        self._in_flight.append(bucket)
        self._sent += members

    def _take(self, gradient: Gradient) -> torch.Tensor | None:
        """This rank's contribution, if it has one."""
        parameter: torch.Tensor = gradient.parameter()
        if gradient in self.local:
            del self.local[gradient]
            return parameter.grad
        if parameter.grad is not None:
            gradient.put_aside(parameter)
        return None

    def _land(self) -> None:
        bucket = self._in_flight.popleft()
        landed = bucket.land(self.coordinator)
        if landed is None:
            self._in_flight.appendleft(bucket)
        for gradient in landed or ():
            self._accept(gradient, gradient.in_flight)

    def _accept(self, gradient: Gradient, reduced: torch.Tensor | None) -> None:
        gradient.keep(reduced)
        gradient.in_flight, gradient.reduced_at = None, self._round
        if gradient not in self.local:
            gradient.restore()


def _layout(grad: torch.Tensor | None) -> int:
    return 0 if grad is None else grad.sparse_dim() if grad.is_sparse else _DENSE
