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
from ringreduce.torch.tensors import TENSORS

Caller = Callable[[Answer, Coordinator], Roll]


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
        self._round = 1
        self._discards = 0

    def forget_plan(self) -> None:
        for bucket in self._buckets:
            for gradient in bucket.gradients:
                gradient.bucket = None
        self._buckets = []

    def start_afresh(self) -> None:
        self.forget_plan()
        self.may_reduce_twice, self._discards = True, 0

    def launch_early(self, bucket: Bucket) -> None:
        """During backward. The last bucket waits for the roll call, which saves waking the thread."""
        if not bucket.launched and bucket is not self._buckets[-1]:
            with self._launching:
                self._launch(bucket, bucket.gradients, wake=True)
                while self._in_flight and self._in_flight[0].request.done:
                    self._land()

    def reduce(self, own: Answer, call: Caller = roll_call.call) -> Roll:
        """Take part in one round, offering the gradients of the policies that are due."""
        while True:
            offered, again = self._offer(own)
            numbers = tuple(sorted([gradient.number for gradient in (*self._sent, *offered)]))
            answer = own._replace(
                known=self.known,
                offer=hash(numbers) >> 2 | 1 if numbers else 0,
                unplanned=any(gradient.bucket is None for gradient in offered),
                again=again,
                discards=self._discards,
            )
            roll = call(answer, self.coordinator)
            self._check_parameters(roll)
            if roll.most.offer or roll.least.offer:
                agreed = roll.most.offer == roll.least.offer and not roll.most.unplanned
                self._finish_round(offered if agreed else self._census(offered), own, roll)
            if not roll.most.again:
                self._check_progress(roll)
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
                late=policy.late,
                donor=0 if policy.late else rank + 1,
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
            self._discards, policy.late = 0, False
            if roll.most.late and roll.most.donor:
                self._copy_gradients(policy, donating=roll.most.donor == rank + 1)

    def clear(self, policy: Policy, stepped: bool) -> None:
        """After step(), or before zero_grad()."""
        if stepped:
            for parameter, gradient in zip(policy.parameters, policy.gradients, strict=True):
                if parameter.grad is not None:
                    gradient.remember(parameter.grad)  # Clipped or not, it is the same on every rank.
        else:
            unreduced = [each for each in self.local if policy in each.owners]
            for gradient in unreduced:
                del self.local[gradient]
            if unreduced or any(each.reduced_at > policy.cleared_at for each in policy.gradients):
                self._discards += 1
        policy.passes, policy.cleared_at = 0, self._round
        self._round += 1

    def _gather_leftovers(self, policy: Policy, trust_user: bool) -> bool:
        """Note the gradients that the user set. Return whether any unreduced one was changed."""
        tampered = False
        may_reduce_twice = self.may_reduce_twice and not trust_user
        for parameter, gradient in zip(policy.parameters, policy.gradients, strict=True):
            grad = parameter.grad
            if grad is None:
                continue
            if gradient in self.local:
                tampered = tampered or (gradient.changed(grad) and bool(grad.any()))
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

    def _census(self, offered: list[Gradient]) -> list[Gradient]:
        """What any rank holds for a policy that is due on any rank. Plans buckets for what is new."""
        arrival, due = table = np.zeros((2, self.known), np.int32)
        held = [gradient.number for gradient in (*self._sent, *self.local)]
        arrival[held] = np.arange(1, len(held) + 1)
        due[[gradient.number for gradient in (*self._sent, *offered)]] = 1
        roll_call.largest(table, self.coordinator)
        policies = {self.by_number[number].policy for number in np.flatnonzero(due).tolist()}
        numbers = sorted(np.flatnonzero(arrival).tolist(), key=arrival.__getitem__)
        used = [each for number in numbers if (each := self.by_number[number]).policy in policies]
        self._buckets += buckets.plan((each for each in used if each.bucket is None), self._bucket_bytes)
        return used

    def _finish_round(self, used: list[Gradient], own: Answer, roll: Roll) -> None:
        wanted = set(used)
        for bucket in self._buckets:
            if not bucket.launched and (members := [each for each in bucket.gradients if each in wanted]):
                self._launch(bucket, members, wake=False)
        try:
            while self._in_flight:
                self._land()
        finally:
            late = own.late if own.in_backward else own.in_step and not roll.least.in_step
            for bucket in self._buckets:
                if bucket.launched:
                    bucket.policy.passes = 0
                    bucket.policy.late |= bool(late)
                bucket.launched = False
                bucket.arrived.clear()
            self._sent = []
            self._round += 1
            self.may_reduce_twice = roll.everyone_answered

    def _launch(self, bucket: Bucket, members: list[Gradient], wake: bool) -> None:
        local = self.local
        for gradient in members:
            parameter = gradient.parameter()
            if gradient in local:
                del local[gradient]
                gradient.in_flight = parameter.grad
            else:
                if parameter.grad is not None:
                    gradient.put_aside(parameter)
                gradient.in_flight = torch.zeros_like(parameter)
        bucket.launch(members, self.coordinator, wake)
        self._in_flight.append(bucket)
        self._sent += members

    def _land(self) -> None:
        for gradient in self._in_flight.popleft().land(self.coordinator):
            gradient.keep(gradient.in_flight)
            gradient.in_flight, gradient.reduced_at = None, self._round
            if gradient not in self.local:
                gradient.restore()

    def _copy_gradients(self, policy: Policy, donating: bool) -> None:
        """A rank that was already in step() has missed what followed backward, such as clipping."""
        present = np.array([donating and each.grad is not None for each in policy.parameters], np.int32)
        roll_call.largest(present, self.coordinator)
        if not donating:
            for parameter, exists in zip(policy.parameters, present, strict=True):
                parameter.grad = torch.zeros_like(parameter) if exists else None
        grads = [each.grad for each in policy.parameters if each.grad is not None]
        request = Allreduce(TENSORS, self.coordinator.group, grads, ReduceOp.Sum, in_place=True)
        self.coordinator.run(request, "gradients for the ranks that ran fewer passes")
        for parameter, gradient in zip(policy.parameters, policy.gradients, strict=True):
            if parameter.grad is not None:
                gradient.remember(parameter.grad)

    def _check_parameters(self, roll: Roll) -> None:
        if roll.most.known != roll.least.known:
            raise MismatchError(
                f"DistributedOptimizer: the ranks have wrapped between {roll.least.known} and "
                f"{roll.most.known} parameters; rank {self.coordinator.group.job_rank} has {self.known}. "
                "Build the same model and wrap the same optimizers, in the same order, on every rank."
            )

    def _check_progress(self, roll: Roll) -> None:
        most, least, _ = roll
        if most.tampered:
            raise MismatchError(
                f"step(): rank {most.tampered - 1} changed its gradients before they were reduced, by "
                "clipping them for example. After no_sync(), or fewer passes than backward_passes_per_step, "
                "call optimizer.synchronize() before you change them."
            )
        skipped = most.in_step and not least.in_step and most.discards != least.discards
        if skipped or (least.in_step and most.optimizer != least.optimizer):
            raise MismatchError(
                f"step(): some ranks skipped an optimizer's step that others took (seen on rank "
                f"{self.coordinator.group.job_rank}). Decide alike on every rank: call "
                "optimizer.synchronize() before you look at the gradients, and allreduce a loss before you "
                "branch on it."
            )
