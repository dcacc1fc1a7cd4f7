"""allreduce: every rank gets the reduction of all ranks' tensors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from ringreduce.collectives import adasum, gradients, ops
from ringreduce.collectives.exact_average import ExactAverage
from ringreduce.collectives.framework import Framework
from ringreduce.collectives.operands import SameShapeRequest, reduction_signature, some
from ringreduce.coordinator.signature import Signature
from ringreduce.dtypes import DTYPES
from ringreduce.transports.cuda.flight import Flight, Stream
from ringreduce.transports.group import Group
from ringreduce.transports.protocol import cut

_MOST_SPARES = 4096
_NOTHING: list[Any] = []


class Allreduce(SameShapeRequest):
    collective = "allreduce"

    def __init__(
        self,
        framework: Framework,
        group: Group,
        tensors: Sequence[Any],
        op: int,
        prescale: float = 1.0,
        postscale: float = 1.0,
        wire: str = "",
        in_place: bool = False,
        fusable: bool = False,
        purpose: str = "",
    ) -> None:
        described = self._unpack(framework, tensors, in_place)
        how = op, float(prescale), float(postscale), wire, fusable, purpose
        self.signature = reduction_signature("allreduce", described, *how)
        self._make_results(tensors, in_place)

    @classmethod
    def run(cls, batch: Sequence[Allreduce], group: Group) -> None:
        signature = batch[0].signature
        present = AbsentAllreduce.fill_in(batch, group) if batch[0].short_handed else batch
        for dtype, device, indices in signature.journeys:
            transport = group.transport(device)
            source, target = cls.buffers(batch, indices)
            if signature.prescale != 1:
                if present:  # The other terms would no longer be neutral.
                    own, scaled = (source, target) if present is batch else cls.buffers(present, indices)
                    transport.memory.scale(scaled, own, ops.scaling(dtype, signature.prescale))
                source = target
            if signature.op == "Adasum":
                sizes = some(signature.sizes, indices)
                for term, result in zip(cut(source, sizes), cut(target, sizes), strict=True):
                    adasum.allreduce(transport, term, result, DTYPES[dtype], group.rank, group.size)
                if signature.postscale != 1:
                    transport.memory.scale(target, target, ops.scaling(dtype, signature.postscale))
            elif how := ops.reduction(signature.op, dtype, group.size, signature.postscale, signature.wire):
                transport.allreduce(source, target, how)
            else:
                ExactAverage(transport, dtype, group.size, signature.postscale).allreduce(source, target)
        cls.write_back(batch)

    def gradient_rule(self, group: Group) -> gradients.Rule | None:
        return None if self._in_place else ops.with_reduction(gradients.allreduce, self.signature)


class RecurringAllreduce(Allreduce):
    """Of one tensor, with a handle. A training loop makes such calls by the thousand, the same on each step.

    So a request that has been collected stays with the coordinator, without its tensors, for the next time.
    """

    def __init__(self, framework: Framework, group: Group, tensors: Sequence[Any], *how: Any) -> None:
        op, prescale, postscale, in_place = how
        super().__init__(framework, group, tensors, op, prescale, postscale, "", in_place, True)
        self._how = op, self.signature.prescale, self.signature.postscale, in_place
        self._find = framework.finder(self._inputs[0], in_place)
        self._original = self.signature if self.flight is None else None

    def renew(self, framework: Framework, tensor: Any, how: tuple[Any, ...]) -> bool:
        """Take on another tensor, if it is the same call."""
        if how != self._how or framework is not self._framework or not (address := self._find(tensor)):
            return False
        self.done = False
        self._inputs = self.result = [tensor]
        self.sources = self.targets = (address,)
        if not self._in_place:
            self._make_results(self._inputs, in_place=False)
        return True

    def collect(self) -> Any:
        result = self.result[0]
        if self.signature is self._original and not self.copied:  # A dispute replaces it.
            if len(spares := self.coordinator.spares) >= _MOST_SPARES:
                spares.clear()
            self._inputs = self.result = _NOTHING
            spares[self.name] = self
        return result


class RepeatedAllreduce(Allreduce):
    """In place, on tensors that the caller knows to fit an earlier signature and not to overlap."""

    _in_place = True

    def __init__(
        self, signature: Signature, tensors: list[Any], addresses: list[int], streams: Sequence[Stream]
    ) -> None:
        self.signature, self.result = signature, tensors
        self.sources = self.targets = addresses
        if streams:
            self.flight = Flight(streams)


class AbsentAllreduce(Allreduce):
    """What a rank that has joined contributes."""

    short_handed = True

    def __init__(self, signature: Signature, device: int) -> None:
        self.signature = signature
        if any(kind == "cuda" for _, kind in signature.kinds):
            self.flight = Flight((), device)

    @classmethod
    def fill_in(cls, batch: Sequence[Allreduce], group: Group) -> list[Allreduce]:
        """Give neutral terms to the requests that have none, and return the others."""
        present = []
        for request in batch:
            if isinstance(request, cls):
                request._make_terms(group)
            else:
                present.append(request)
        return present

    def _make_terms(self, group: Group) -> None:
        signature, self._terms = self.signature, []
        self.sources = self.targets = addresses = [0] * len(signature.tensors)
        for (dtype, device), indices in signature.kinds.items():
            memory, sizes = group.transport(device).memory, some(signature.sizes, indices)
            element = memory.arrays.asarray(ops.neutral(signature.op, DTYPES[dtype]))
            self._terms.append(memory.arrays.tile(element, sum(sizes) // DTYPES[dtype].size))
            for start, _ in memory.buffer(self._terms[-1]).runs():
                for index, address in zip(indices, accumulate(sizes, initial=start), strict=False):
                    addresses[index] = address
