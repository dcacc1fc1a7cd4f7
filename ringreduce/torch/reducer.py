"""Reduces the gradients of all optimizers on one process set, a round at a time.

A round is a roll call and the buckets that it calls for. Every rank takes part in every round,
from the end of a backward pass, from synchronize() or from step(), so ranks may differ in how many
passes they run and in which parameters they use.
"""

from __future__ import annotations

import threading
import weakref
import zlib
from collections import deque
from typing import NamedTuple

import numpy as np
import torch

from ringreduce.collectives.allreduce import Allreduce
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.errors import MismatchError
from ringreduce.torch import buckets, roll_call
from ringreduce.torch.buckets import Bucket
from ringreduce.torch.gradient import Gradient, Policy
from ringreduce.torch.roll_call import Answer, Roll
from ringreduce.torch.sparse import reduce_gradient

DENSE = 100  # As a layout: above any sparse_dim(), so that it wins where the ranks differ.


class Call(NamedTuple):
    """A roll call that this rank has answered."""

    own: Answer
    offered: list[Gradient]
    request: Allreduce


class Reducer:
    def __init__(self, coordinator: Coordinator, bucket_bytes: int) -> None:
        self.coordinator = coordinator
        self.local: dict[Gradient, None] = {}  # Those whose .grad is this rank's own, in order of arrival.
        self.rounds = 0  # How many have been run. Rounds are numbered from 1, alike on every rank.
        self.last_missed = 0  # The last round that found this rank already in step().
        self.may_reduce_twice = True  # Not while a rank has joined: the average would shrink.
        self.discarded = self.drops = 0  # For the roll call, like `tampered`.
        self.tampered = False
        self._bucket_bytes = bucket_bytes
        self._by_number: weakref.WeakValueDictionary[int, Gradient] = weakref.WeakValueDictionary()
        self._known = self._roster = 0
        self._buckets: list[Bucket] = []
        self._in_flight: deque[Bucket] = deque()
        self._sent: list[Gradient] = []  # In this round.
        self._launching = threading.Lock()  # Autograd has a thread for each device.

    def enrol(self, gradient: Gradient) -> None:
        """Give it the number by which the ranks refer to it."""
        self._roster = zlib.crc32(
            f"{gradient.name!a} {tuple(gradient.parameter().shape)}".encode(), self._roster
        )
        gradient.number, self._by_number[self._known] = self._known, gradient
        self._known += 1

    def forget_plan(self) -> None:
        for bucket in self._buckets:
            for gradient in bucket.gradients:
                gradient.bucket = None
        self._buckets = []

    def start_afresh(self, rounds: int) -> None:
        """After join(), during which some ranks have missed rounds and plans."""
        self.forget_plan()
        self.rounds, self.may_reduce_twice = rounds + 1, True
        self.last_missed = self.discarded = self.drops = 0

    def launch_early(self, bucket: Bucket) -> None:
        """During backward. The last bucket waits for the roll call, which saves waking the thread."""
        if bucket.is_ready and bucket is not self._buckets[-1]:
            with self._launching:
                self._launch(bucket, bucket.gradients, wake=True)
                while self._in_flight and self._in_flight[0].can_land_for_free:
                    self._land()

    def reduce(self, own: Answer) -> Roll:
        """Take part in one round, offering the gradients of the policies that are due."""
        return self.conclude(self.answer(own, wake=False))

    def answer(self, own: Answer, wake: bool) -> Call:
        offered, again = self._offer(own)
        numbers = tuple(sorted([gradient.number for gradient in (*self._sent, *offered)]))
        answer = own._replace(
            known=self._known,
            roster=self._roster,
            offer=abs(hash(numbers) >> 2) + 1 if numbers else 0,
            unplanned=any(each.bucket is None or each.parameter().grad.is_sparse for each in offered),
            again=again,
            # A rank that is late gets the others' gradients in step(), whatever it did with its own.
            discarded=0 if own.in_step and own.late else self.discarded,
            drops=self.drops,
            tampered=self.coordinator.group.job_rank + 1 if self.tampered else 0,
        )
        return Call(own, offered, roll_call.start(answer, self.coordinator, wake))

    def conclude(self, call: Call) -> Roll:
        rank = self.coordinator.group.job_rank
        roll = roll_call.hear(call.request, self.coordinator)
        roll.check_parameters(rank, self._known)
        if roll.most.offer:
            agreed = roll.most.offer == roll.least.offer and not roll.most.unplanned
            dense, sparse = (call.offered, {}) if agreed else self._census(call.offered)
            self._finish_round(dense, sparse, call.own, roll)
        if roll.most.again:
            return self.reduce(call.own)
        if problem := roll.disagreement(rank):
            self.discarded, self.drops, self.tampered = 0, 0, False
            raise MismatchError(problem)
        return roll

    def discard(self, gradient: Gradient, policy: Policy) -> None:
        """Note that the user has cleared it, which may throw away what was reduced and never stepped on."""
        if gradient.reduced_at > policy.cleared_at:
            self.discarded = max(self.discarded, gradient.reduced_at)

    def drop(self, local: list[Gradient]) -> None:
        """The same for gradients that were still local."""
        self.drops += bool(local)
        for gradient in local:
            del self.local[gradient]

    def _offer(self, own: Answer) -> tuple[list[Gradient], bool]:
        """The gradients that can still go in this round, and whether there are some that cannot."""
        for bucket in self._buckets if own.in_backward else ():
            if bucket.is_ready:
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
        arrival, due, layout = table = np.zeros((3, self._known), np.int32)
        held = [gradient.number for gradient in (*self._sent, *self.local)]
        arrival[held] = np.arange(1, len(held) + 1)
        due[[gradient.number for gradient in (*self._sent, *offered)]] = 1
        layout[held] = [DENSE] * len(self._sent) + [layout_of(each.parameter().grad) for each in self.local]
        roll_call.largest(table, self.coordinator)
        policies = {self._by_number[number].policy for number in np.flatnonzero(due).tolist()}
        numbers = sorted(np.flatnonzero(arrival).tolist(), key=arrival.__getitem__)
        used = [each for number in numbers if (each := self._by_number[number]).policy in policies]
        dense = [each for each in used if layout[each.number] == DENSE]
        self._buckets += buckets.plan((each for each in dense if each.bucket is None), self._bucket_bytes)
        return dense, {each: int(layout[each.number]) for each in used if layout[each.number] != DENSE}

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
            self.rounds += 1
            if own.late if own.in_backward else own.in_step and not roll.least.in_step:
                self.last_missed = self.rounds
            launched = (bucket.gradients[0] for bucket in self._buckets if bucket.launched)
            for policy in {each.policy for each in (*launched, *sparse)}:
                policy.passes = 0
            for bucket in self._buckets:
                bucket.launched = False
                bucket.arrived.clear()
            self._sent = []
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
        grad = parameter.grad
        if gradient in self.local:
            del self.local[gradient]
        elif grad is not None and not gradient.set_by_user(grad, gradient.policy, may_reduce_twice=False):
            gradient.put_aside(parameter)
            return None
        if grad is not None:
            gradient.policy.stake = self.rounds + 1
        return grad

    def _land(self) -> None:
        bucket = self._in_flight.popleft()
        landed = bucket.land(self.coordinator)
        if landed is None:
            self._in_flight.appendleft(bucket)
        for gradient in landed or ():
            self._accept(gradient, gradient.in_flight)

    def _accept(self, gradient: Gradient, reduced: torch.Tensor | None) -> None:
        gradient.keep(reduced)
        gradient.in_flight, gradient.reduced_at = None, self.rounds + 1
        if gradient not in self.local:
            gradient.restore()


def layout_of(grad: torch.Tensor | None) -> int:
    return 0 if grad is None else grad.sparse_dim() if grad.is_sparse else DENSE
