"""Reduces the gradients of all optimizers on one process set, a round at a time.

A round is a roll call and the buckets that it calls for. Every rank takes part in every round,
from the end of a backward pass, from synchronize() or from step(), so ranks may differ in how many
passes they run and in which parameters they use.
"""

from __future__ import annotations

import random
import threading
import weakref
import zlib
from collections import deque
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from ringreduce.collectives.allreduce import Allreduce
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.errors import MismatchError
from ringreduce.torch import buckets, internals, roll_call
from ringreduce.torch.buckets import Bucket
from ringreduce.torch.gradient import Gradient, Policy, accept
from ringreduce.torch.roll_call import Answer, Roll
from ringreduce.torch.sparse import Rows, reduce_gradients

DENSE = 100  # As a layout: above any sparse_dim(), so that it wins where the ranks differ.

# Each gradient has a random number, and their sum stands for a set of them.
_TOKEN, _TOKEN_BITS = attrgetter("token"), 40

_MOST_DOUBLED_BUCKETS, _HOLD_BACK_SECONDS = 2, 1.0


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
        self.bucket_bytes = bucket_bytes
        self._by_number: weakref.WeakValueDictionary[int, Gradient] = weakref.WeakValueDictionary()
        self._known = self._roster = 0
        self._buckets: list[Bucket] = []
        self._in_flight: deque[Bucket] = deque()
        self._sent: list[Gradient] = []  # In this round.
        self._ranks_were_alike = False  # In the gradients that they offered in the last round.
        self._launching = threading.Lock()  # Autograd has a thread for each device.

    def enrol(self, gradient: Gradient) -> None:
        """Give it the number by which the ranks refer to it."""
        self._roster = zlib.crc32(
            f"{gradient.name!a} {tuple(gradient.parameter().shape)}".encode(), self._roster
        )
        gradient.number, self._by_number[self._known] = self._known, gradient
        gradient.token = random.Random(self._known).getrandbits(_TOKEN_BITS) + 1
        self._known += 1

    @property
    def overlaps(self) -> bool:
        return any(bucket.overlaps for bucket in self._buckets[:-1])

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
        first = bucket.gradients[0]
        if first.bucket is bucket and bucket is not self._buckets[-1] and not first.policy.low_rank:
            with self._launching:
                self._launch_if_complete(bucket, wake=True)
                self._hold_back()
                while self._in_flight and self._in_flight[0].can_land_for_free:
                    self._land()

    def reduce(self, own: Answer) -> Roll:
        """Take part in one round, offering the gradients of the policies that are due."""
        return self.conclude(self.answer(own, wake=False))

    def answer(self, own: Answer, wake: bool) -> Call:
        offered, answer = self._offer(own)
        answer = answer._replace(
            known=self._known,
            roster=self._roster,
            offer=sum(map(_TOKEN, self._sent), sum(map(_TOKEN, offered))),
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
            self._ranks_were_alike = roll.most.offer == roll.least.offer
            agreed = self._ranks_were_alike and not roll.most.unplanned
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
            if gradient.policy.low_rank:
                gradient.policy.feedback.discard(gradient)

    def drop(self, local: list[Gradient]) -> None:
        """The same for gradients that were still local."""
        self.drops += bool(local)
        for gradient in local:
            del self.local[gradient]

    def _hold_back(self) -> None:
        """A pass that adds to reduced gradients has both in memory, so it must not run far ahead.

        A rank that uses other parameters sends its buckets only at the end, so the wait has a limit.
        """
        if self._ranks_were_alike and len(self._in_flight) > _MOST_DOUBLED_BUCKETS:
            oldest = self._in_flight[0]
            if oldest.gradients[0].set_aside is not None and oldest.request.flight is None:
                self._ranks_were_alike = oldest.is_done_within(_HOLD_BACK_SECONDS)

    def _offer(self, own: Answer) -> tuple[list[Gradient], Answer]:
        """The gradients that can still go in this round, and what the others must know of them."""
        for bucket in self._buckets if own.in_backward else ():
            self._launch_if_complete(bucket, wake=False)
        offered, again, unplanned = [], False, False
        for gradient in list(self.local):
            parameter, planned = gradient.parameter(), gradient.bucket
            if parameter is None or (grad := parameter.grad) is None:
                del self.local[gradient]
            elif planned is not None and planned.launched:
                again = True
            elif gradient.policy.due:
                offered.append(gradient)
                unplanned = unplanned or planned is None or grad.is_sparse
        return offered, own._replace(again=again, unplanned=unplanned)

    def _census(self, offered: list[Gradient]) -> tuple[list[Gradient], dict[Gradient, int]]:
        """What any rank holds for a policy that is due on any rank. Plans buckets for what is new.

        The dense gradients come first, then those that are sparse everywhere, with their sparse_dim().
        """
        arrival, due, layout, crowded, age = table = np.zeros((5, self._known), np.int32)
        crowded[:] = not self.coordinator.group.gains_from_overlap(torch.get_num_threads())
        held = [gradient.number for gradient in (*self._sent, *self.local)]
        arrival[held] = np.arange(1, len(held) + 1)
        due[[gradient.number for gradient in (*self._sent, *offered)]] = 1
        layout[held] = [DENSE] * len(self._sent) + [layout_of(each.parameter().grad) for each in self.local]
        # A rank that has been in join() is behind in PowerSGD's warm-up.
        low_rank = [each for each in self._by_number.values() if each.policy.low_rank]
        memories = {each.number: each.policy.feedback.memory_of(each) for each in low_rank}
        age[list(memories)] = [memory.reductions for memory in memories.values()]
        roll_call.largest(table, self.coordinator)
        for number, memory in memories.items():
            memory.reductions = int(age[number])
        policies = {self._by_number[number].policy for number in np.flatnonzero(due).tolist()}
        numbers = sorted(np.flatnonzero(arrival).tolist(), key=arrival.__getitem__)
        used = [each for number in numbers if (each := self._by_number[number]).policy in policies]
        dense = [each for each in used if layout[each.number] == DENSE]
        new = [each for each in dense if each.bucket is None]
        self._buckets += buckets.plan(new, self.bucket_bytes, overlap_on_cpu=not crowded.any())
        return dense, {each: int(layout[each.number]) for each in used if layout[each.number] != DENSE}

    def _finish_round(
        self, dense: list[Gradient], sparse: dict[Gradient, int], own: Answer, roll: Roll
    ) -> None:
        wanted = set(dense)
        for bucket in self._buckets:
            if not bucket.launched and (members := [each for each in bucket.gradients if each in wanted]):
                self._launch_some(bucket, members)
        try:
            while self._in_flight:
                self._land()
            for op in sorted({each.policy.op for each in sparse}):
                alike = [each for each in sparse if each.policy.op == op]
                rows = [Rows(self._take(each), each.parameter(), sparse[each]) for each in alike]
                for gradient, reduced in zip(
                    alike, reduce_gradients(rows, op, self.coordinator), strict=True
                ):
                    gradient.in_flight = reduced
            accept(sparse, self.rounds + 1, self.local)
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

    def _launch_if_complete(self, bucket: Bucket, wake: bool) -> None:
        """The usual case, which needs no word from the other ranks."""
        local, members = self.local, bucket.gradients
        if bucket.launched or not local.keys() >= bucket.members or not members[0].policy.due:
            return
        tensors = [gradient.parameter().grad for gradient in members]
        if [tensor for tensor in tensors if tensor is None or tensor.is_sparse]:
            return
        if not wake and len(local) == len(members):  # No hook can be adding to it now.
            local.clear()
        for gradient in members if local else ():
            del local[gradient]
        members[0].policy.stake = self.rounds + 1
        self._launch(bucket, members, tensors, wake)

    def _launch_some(self, bucket: Bucket, members: list[Gradient]) -> None:
        owns = [(self._take(gradient), gradient.parameter()) for gradient in members]
        tensors = [torch.zeros_like(parameter) if own is None else own for own, parameter in owns]
        self._launch(
            bucket, members, [each.to_dense() if each.is_sparse else each for each in tensors], wake=False
        )

    def _launch(
        self, bucket: Bucket, members: list[Gradient], tensors: list[torch.Tensor], wake: bool
    ) -> None:
        # Autograd may hand out a view of a tensor that it still needs, and we reduce in place.
        users = internals.storage_users(tensors)
        for index in range(len(users)) if max(users) > 1 else ():
            if users[index] > 1 and members[index].users_own() is not tensors[index]:
                members[index].parameter().grad = tensors[index] = tensors[index].clone()
        bucket.launch(members, tensors, self.rounds + 1, self.coordinator, wake)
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
        if landed is None:  # No rank waits for a second trip before it has begun all of them.
            self._in_flight.append(bucket)
        else:
            accept(landed, self.rounds + 1, self.local)


def layout_of(grad: torch.Tensor | None) -> int:
    return 0 if grad is None else grad.sparse_dim() if grad.is_sparse else DENSE
