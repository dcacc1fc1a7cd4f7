"""What requests that carry tensors have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain
from operator import attrgetter, is_not, itemgetter
from typing import Any, TypeVar

from ringreduce._native import Buffer
from ringreduce.collectives import ops
from ringreduce.collectives.framework import Description, Framework
from ringreduce.collectives.gradients import Rule
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.coordinator.request import Request
from ringreduce.coordinator.signature import FREE, Signature, TensorType
from ringreduce.transports.cuda.flight import Flight
from ringreduce.transports.group import Group

T = TypeVar("T")

_DEVICE = itemgetter(2)  # Of a Description.
SIZES, SOURCES, TARGETS = attrgetter("signature.sizes"), attrgetter("sources"), attrgetter("targets")


@functools.lru_cache(maxsize=1024)
def signature_of(collective: str, described: tuple[Description, ...], **details: Any) -> Signature:
    types = tuple(TensorType(dtype, tuple(shape), device) for dtype, shape, device in described)
    return Signature(collective, types, **details)


@functools.lru_cache(maxsize=4096)
def reduction_signature(
    collective: str,
    described: tuple[Description, ...],
    op: int,
    prescale: float,
    postscale: float,
    wire: str,
    fusable: bool,
    purpose: str = "",
    root: int | None = None,
) -> Signature:
    name, prescale, postscale = ops.check(op, prescale, postscale, (dtype for dtype, _, _ in described))
    how = {"op": name, "prescale": prescale, "postscale": postscale, "wire": wire, "root": root}
    joinable, fusable = collective == "allreduce", fusable and name != "Adasum"
    return signature_of(collective, described, purpose=purpose, joinable=joinable, fusable=fusable, **how)


def rows_of(description: Description) -> int:
    if not description[1]:
        raise ValueError("a 0-d tensor has no first dimension to work along. Pass tensor.reshape(1).")
    return description[1][0]


def with_free_rows(description: Description) -> Description:
    dtype, shape, device = description
    return dtype, (FREE, *shape[1:]), device


def flat(
    batch: Sequence[Any], of: Callable[[Any], Sequence[T]], indices: list[int] | None = None
) -> Sequence[T]:
    """What the requests have for each of their tensors, or for those of one kind."""
    return some(of(batch[0]), indices) if len(batch) == 1 else list(chain.from_iterable(map(of, batch)))


def some(values: Sequence[T], indices: list[int] | None) -> Sequence[T]:
    return values if indices is None else [values[index] for index in indices]


class TensorRequest(Request):
    """Its result is a list of tensors."""

    collective: str
    result: list[Any]
    # With a handle: who runs it, and what turns the list into what the caller expects.
    coordinator: Coordinator
    pick: Callable[[list[Any]], Any]

    def __init__(self, framework: Framework, group: Group, tensors: Sequence[Any], *how: Any) -> None:
        """Check this rank's arguments, and set the signature."""
        raise NotImplementedError

    def _unpack(
        self, framework: Framework, tensors: Sequence[Any], writable: bool
    ) -> tuple[Description, ...]:
        self._framework = framework
        self._inputs: Sequence[Any]
        self.sources: Sequence[int]
        described: tuple[Description, ...]
        if len(tensors) == 1:
            dense, address, description = framework.unpack(tensors[0], writable)
            self._inputs, self.sources, described = (dense,), (address,), (description,)
            on_gpu = description[2] == "cuda"
        else:
            unpacked = [framework.unpack(tensor, writable) for tensor in tensors]
            self._inputs, self.sources, described = zip(*unpacked, strict=True) if unpacked else ((), (), ())
            on_gpu = "cuda" in map(_DEVICE, described)
        if on_gpu:
            pairs = zip(self._inputs, described, strict=True)
            self.flight = Flight(framework.streams([each for each, about in pairs if about[2] == "cuda"]))
        return described

    def collect(self) -> Any:
        """For synchronize(), once."""
        return self.pick(self.result)

    def gradient_rule(self, group: Group) -> Rule | None:
        """Once it is done. None where the results cannot be differentiated."""
        return None

    def _allocate_late(self, index: int, shape: Sequence[int], group: Group) -> tuple[Any, int]:
        """Collective. A result like that input, whose shape is known only once the ranks have met."""
        if self.flight is None:
            return self._framework.allocate(self._inputs[index], shape)
        with group.gpu.together(), self.flight.allocating():
            return self._framework.allocate(self._inputs[index], shape)


class SameShapeRequest(TensorRequest):
    """Each result has the shape of its input, and may be the input."""

    targets: Sequence[int]
    _in_place = False
    copied = False  # It works in place on a copy, and has to write that back.

    def _make_results(self, tensors: Sequence[Any], in_place: bool) -> None:
        if not in_place:
            self.result, self.targets = [], []
            for dense in self._inputs:
                result, address = self._framework.allocate(dense)
                self.result.append(result)
                self.targets.append(address)
            return
        self._in_place = True
        self.result, self.targets = list(tensors), self.sources
        if len(tensors) > 1 and Buffer(self.sources, self.signature.sizes).overlaps_itself():
            self._separate()
        self.copied = (
            self._inputs[0] is not tensors[0]
            if len(tensors) == 1
            else any(map(is_not, self._inputs, tensors))
        )

    def _separate(self) -> None:
        """Memory that two tensors share would be reduced twice, so work on copies."""
        copies = [self._framework.allocate(dense) for dense in self._inputs]
        for (copy, _), dense in zip(copies, self._inputs, strict=True):
            self._framework.assign(copy, dense)
        self._inputs, self.sources = zip(*copies, strict=True)
        self.targets = self.sources

    @staticmethod
    def buffers(batch: Sequence[SameShapeRequest], indices: list[int] | None) -> tuple[Buffer, Buffer]:
        """The source and the target."""
        if len(batch) == 1 and indices is None:
            sizes: Sequence[int]
            sizes, sources, targets = batch[0].signature.sizes, batch[0].sources, batch[0].targets
        else:
            sizes, sources, targets = (flat(batch, each, indices) for each in (SIZES, SOURCES, TARGETS))
        source = Buffer(sources, sizes)
        return source, source if targets == sources else Buffer(targets, sizes)

    @staticmethod
    def write_back(batch: Sequence[SameShapeRequest]) -> None:
        for request in batch:
            if request.copied:
                with request.flight.diverted() if request.flight else nullcontext():
                    for tensor, dense in zip(request.result, request._inputs, strict=True):
                        if dense is not tensor:
                            request._framework.assign(tensor, dense)
