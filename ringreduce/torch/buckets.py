"""Gradients that are reduced together, in place, as one grouped allreduce."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ringreduce.collectives.allreduce import Allreduce
from ringreduce.collectives.compression import Compressor, overflowed
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.torch.gradient import Gradient
from ringreduce.torch.tensors import TENSORS

# A bucket costs some tens of microseconds of Python. A small one starts sooner, leaves less to wait
# for after backward, and on the CPU is still in cache.
_BUCKET_BYTES = {"cpu": 2 << 20, "cuda": 16 << 20}


class Bucket:
    def __init__(self, gradients: list[Gradient]) -> None:
        self.gradients = gradients
        self.arrived: set[Gradient] = set()
        self.launched = False
        self._name = f"gradients from number {gradients[0].number}"
        self._orders = {each: order for each in gradients if (order := _memory_order(each.parameter()))}
        self._purpose = self._describe(gradients)
        for gradient in gradients:
            gradient.bucket = self

    @property
    def is_ready(self) -> bool:
        return not self.launched and len(self.arrived) == len(self.gradients)

    def launch(self, gradients: list[Gradient], coordinator: Coordinator, wake: bool) -> None:
        """Start to reduce the `in_flight` tensors of some of its gradients, or of all."""
        self.launched = True
        self._members = gradients
        self._policy = gradients[0].policy
        self._send(self._policy.compression, coordinator, wake)

    @property
    def can_land_for_free(self) -> bool:
        """On a GPU it never can: the stream would wait."""
        return self.request.done and self.request.flight is None

    def land(self, coordinator: Coordinator) -> list[Gradient] | None:
        """Wait, and return the gradients whose `in_flight` now holds the result; None if they left again."""
        coordinator.wait(self.request)
        if self._compressed:
            compression = self._policy.compression
            # Every rank has the same bits, so all decide alike.
            if overflowed(compression, [(packed, ctx) for _, packed, ctx in self._compressed]):
                self._send(Compressor, coordinator, wake=True)
                return None
            for tensor, packed, ctx in self._compressed:
                TENSORS.assign(tensor, compression.decompress(packed, ctx))
        del self.request, self._compressed
        return self._members

    def _send(self, compression: Any, coordinator: Coordinator, wake: bool) -> None:
        gradients = self._members
        tensors: list[Any] = [gradient.in_flight for gradient in gradients]
        if self._orders:
            orders = map(self._orders.get, gradients)
            tensors = [t.permute(order) if order else t for t, order in zip(tensors, orders, strict=True)]
        policy = self._policy
        self._compressed = []
        if compression is not Compressor:
            self._compressed = [(tensor, *compression.compress(tensor)) for tensor in tensors]
            tensors = [packed for _, packed, _ in self._compressed]
        purpose = self._purpose if len(gradients) == len(self.gradients) else self._describe(gradients)
        factors = 1 / policy.predivide, policy.predivide
        self.request = Allreduce(
            TENSORS, coordinator.group, tensors, policy.op, *factors, True, False, purpose
        )
        coordinator.submit(self.request, self._name, wake)

    def _describe(self, gradients: list[Gradient]) -> str:
        layout = hash(tuple((each.number, self._orders.get(each, ())) for each in gradients)) & 0xFFFFFFFF
        return f"{len(gradients)} gradients from {gradients[0].name} on, with memory layout {layout:08x}"


def plan(in_order_of_arrival: Iterable[Gradient], bucket_bytes: int) -> list[Bucket]:
    """Buckets in the order in which they fill up."""
    full: list[list[Gradient]] = []
    filling: dict[object, list[Gradient]] = {}
    sizes: dict[object, int] = {}
    for gradient in in_order_of_arrival:
        parameter = gradient.parameter()
        kind = gradient.policy, parameter.dtype, parameter.device.type
        filling.setdefault(kind, []).append(gradient)
        sizes[kind] = sizes.get(kind, 0) + parameter.numel() * parameter.element_size()
        if sizes[kind] >= (bucket_bytes or _BUCKET_BYTES["cuda" if parameter.is_cuda else "cpu"]):
            full.append(filling.pop(kind))
            del sizes[kind]
    return [Bucket(gradients) for gradients in (*full, *filling.values())]


def _memory_order(parameter: torch.Tensor) -> Sequence[int]:
    """The permutation that spares a channels_last gradient its copy; empty if none is needed."""
    if parameter.is_contiguous():
        return ()
    return tuple(sorted(range(parameter.dim()), key=parameter.stride, reverse=True))
