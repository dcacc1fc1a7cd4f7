"""What requests that carry tensors have in common."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from operator import itemgetter
from typing import Any

from ringreduce._native import Buffer
from ringreduce.collectives.framework import Description, Framework
from ringreduce.collectives.gradients import Rule
from ringreduce.coordinator.request import Request
from ringreduce.coordinator.signature import FREE, Signature, TensorType
from ringreduce.transports.cuda.flight import Flight
from ringreduce.transports.group import Group

_DEVICE = itemgetter(2)  # Of a Description.


@functools.lru_cache(maxsize=1024)
def signature_of(collective: str, described: tuple[Description, ...], **details: Any) -> Signature:
    types = tuple(TensorType(dtype, tuple(shape), device) for dtype, shape, device in described)
    return Signature(collective, types, **details)


def rows_of(description: Description) -> int:
    if not description[1]:
        raise ValueError("a 0-d tensor has no first dimension to work along. Pass tensor.reshape(1).")
    return description[1][0]


def with_free_rows(description: Description) -> Description:
    dtype, shape, device = description
    return dtype, (FREE, *shape[1:]), device


class TensorRequest(Request):
    """Its result is a list of tensors."""

    collective: str
    result: list[Any]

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

    def _separate(self) -> None:
        """Memory that two tensors share would be reduced twice, so work on copies."""
        copies = [self._framework.allocate(dense) for dense in self._inputs]
        for (copy, _), dense in zip(copies, self._inputs, strict=True):
            self._framework.assign(copy, dense)
        self._inputs, self.sources = zip(*copies, strict=True)
        self.targets = self.sources

    def buffers(self, indices: list[int]) -> tuple[Buffer, Buffer]:
        """The source and the target, of some of the tensors."""
        sizes, sources, targets = self.signature.sizes, self.sources, self.targets
        if len(indices) < len(sizes):
            sizes, sources, targets = ([each[i] for i in indices] for each in (sizes, sources, targets))
        source = Buffer(sources, sizes)
        return source, source if self._in_place else Buffer(targets, sizes)

    def write_back(self) -> None:
        if self._in_place:
            for tensor, dense in zip(self.result, self._inputs, strict=True):
                if dense is not tensor:
                    with self.flight.diverted() if self.flight else nullcontext():
                        self._framework.assign(tensor, dense)
