"""Gradients that are reduced together, in place, as one grouped allreduce."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ringreduce.collectives.allreduce import Allreduce, RepeatedAllreduce
from ringreduce.collectives.compression import wire_of
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.coordinator.signature import Signature
from ringreduce.torch import internals
from ringreduce.torch.gradient import Gradient
from ringreduce.torch.powersgd import Exchange
from ringreduce.torch.tensors import TENSORS, memory_order
from ringreduce.transports import defaults


class _Precedent(NamedTuple):
    """A launch whose checks hold for later ones."""

    how: tuple[Any, ...]
    fits: Callable[..., bool]
    signature: Signature


class Bucket:
    def __init__(self, gradients: list[Gradient], overlaps: bool) -> None:
        self.gradients = gradients
        self.members = set(gradients)
        self.overlaps = overlaps  # It leaves while backward is still running.
        self._last: _Precedent | None = None
        self.arrived: set[Gradient] = set()
        self.launched = False
        self._exchange: Exchange | None = None
        self._compressed: list[tuple[Any, ...]] = []  # A tensor, and what compress() made of it.
        self._name = f"gradients from number {gradients[0].number}"
        self._orders = {each: order for each in gradients if (order := memory_order(each.parameter()))}
        self._purpose = self._describe(gradients)
        for gradient in gradients:
            gradient.bucket = self

    def launch(
        self,
        gradients: list[Gradient],
        tensors: list[torch.Tensor],
        round_number: int,
        coordinator: Coordinator,
        wake: bool,
    ) -> None:
        """Start to reduce these tensors, for some of its gradients or for all."""
        self.launched = True
        self._leaving = gradients
        for gradient, tensor in zip(gradients, tensors, strict=True):
            gradient.in_flight = tensor
        self._policy = gradients[0].policy
        if self._orders:
            orders = map(self._orders.get, gradients)
            tensors = [t.permute(order) if order else t for t, order in zip(tensors, orders, strict=True)]
        self.request = self._begin(tensors, round_number, coordinator)
        coordinator.submit(self.request, self._name, wake)

    @property
    def can_land_for_free(self) -> bool:
        """On a GPU it never can: the stream would wait."""
        return self.request.done and self.request.flight is None

    def is_done_within(self, seconds: float) -> bool:
        done = threading.Event()
        self.request.when_done(done.set)
        return done.wait(seconds)

    def land(self, coordinator: Coordinator) -> list[Gradient] | None:
        """Wait, and return the gradients whose `in_flight` now holds the result; None if they left again."""
        coordinator.wait(self.request)
        if exchange := self._exchange:
            if exchange.may_go_on and (factors := exchange.second_trip()):
                self.request = self._make_request(factors, "", coordinator)
                coordinator.submit(self.request, self._name, wake=False)
                return None
            exchange.finish()
        for tensor, packed, ctx in self._compressed:
            TENSORS.assign(tensor, self._policy.compression.decompress(packed, ctx))
        del self.request
        self._exchange, self._compressed = None, []
        return self._leaving

    def _begin(self, tensors: list[torch.Tensor], round_number: int, coordinator: Coordinator) -> Allreduce:
        policy, compression = self._policy, self._policy.compression
        self._exchange, self._compressed = None, []
        if policy.low_rank:
            self._exchange = Exchange(compression, self._leaving, tensors)
            return self._make_request(self._exchange.first_trip(round_number), "", coordinator)
        if (wire := wire_of(compression)) is None:
            self._compressed = [(tensor, *compression.compress(tensor)) for tensor in tensors]
            tensors = [packed for _, packed, _ in self._compressed]
        whole, how, last = (
            len(tensors) == len(self.gradients),
            (policy.op, policy.predivide, wire),
            self._last,
        )
        if whole and last and last.how == how and last.fits(*tensors):
            streams = () if tensors[0].is_cpu else TENSORS.streams(tensors)
            return RepeatedAllreduce(
                last.signature, tensors, list(map(torch.Tensor.data_ptr, tensors)), streams
            )
        request = self._make_request(tensors, wire or "", coordinator)
        if whole and len(request.signature.kinds) == 1 and not request.copied:
            self._last = _Precedent(how, internals.likeness(tensors), request.signature)
        return request

    def _make_request(self, tensors: list[torch.Tensor], wire: str, coordinator: Coordinator) -> Allreduce:
        policy = self._policy
        purpose = (
            self._purpose if len(self._leaving) == len(self.gradients) else self._describe(self._leaving)
        )
        if policy.low_rank:
            purpose += f", by {policy.compression}"
        how = policy.op, 1 / policy.predivide, policy.predivide
        return Allreduce(TENSORS, coordinator.group, tensors, *how, in_place=True, purpose=purpose, wire=wire)

    def _describe(self, gradients: list[Gradient]) -> str:
        layout = hash(tuple((each.number, self._orders.get(each, ())) for each in gradients)) & 0xFFFFFFFF
        return f"{len(gradients)} gradients from {gradients[0].name} on, with memory layout {layout:08x}"


def plan(in_order_of_arrival: Iterable[Gradient], bucket_bytes: int, overlap_on_cpu: bool) -> list[Bucket]:
    """Buckets in the order in which they fill up."""
    full: list[list[Gradient]] = []
    filling: dict[object, list[Gradient]] = {}
    sizes: dict[object, int] = {}
    for gradient in in_order_of_arrival:
        parameter = gradient.parameter()
        kind = gradient.policy, parameter.dtype, parameter.device.type
        filling.setdefault(kind, []).append(gradient)
        sizes[kind] = sizes.get(kind, 0) + parameter.nbytes
        limit = bucket_bytes or defaults.bucket_bytes(parameter.is_cpu and overlap_on_cpu)
        # PowerSGD sends little and travels twice, so its cost is in the number of buckets.
        if sizes[kind] >= limit and not gradient.policy.low_rank:
            full.append(filling.pop(kind))
            del sizes[kind]
    always = overlap_on_cpu or bucket_bytes > 0
    return [
        Bucket(each, (always or not each[0].parameter().is_cpu) and not each[0].policy.low_rank)
        for each in (*full, *filling.values())
    ]
