"""Any collective in any form, through any interface: what goes in, and what must come out."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks import interfaces
from benchmarks.names import TENSORFLOW, TORCH, Way
from benchmarks.patterns import Stream, Stretch, holds
from benchmarks.team import Team
from benchmarks.workloads import Samples, Workload

ROOT = 0
ROW = 257  # Elements in a row of a transposed tensor.
IMAGE = (24, 7, 7)  # Of a channels_last one.


@dataclass(frozen=True)
class Collective(Workload):
    """`function` is named as in Horovod's API. `sizes` are the bytes of each rank's inputs.

    Where `function` returns a new tensor, every library allocates one within the timed part. Blocking calls
    are reported per call: a tiny call is shorter than the ranks' skew at the start, so a sample of those is
    many calls in a row, each on its own tensor. Inputs are written afresh before every sample, as gradients
    are.
    """

    function: str
    sizes: Sequence[int]
    interface: str = "torch"
    dtype: str = "float32"
    op: str = "Sum"
    prescale: float = 1
    strides: str = ""  # Or transposed, sliced or channels_last.
    uneven: bool = False  # Rank r has r more elements for allgather, and sends them to rank 0 in alltoall.
    members: tuple[int, ...] = ()

    @property
    def framework(self) -> str:
        return TENSORFLOW if self.interface in interfaces.OF_TENSORFLOW else TORCH

    @property
    def kind(self) -> str:
        return self.function.removeprefix("grouped_").rstrip("_").removesuffix("_async")

    @property
    def in_place(self) -> bool:
        return self.function.endswith("_")

    @property
    def grouped(self) -> bool:
        return self.function.startswith("grouped_")

    @property
    def blocking(self) -> bool:
        return "_async" not in self.function

    @property
    def in_turn(self) -> bool:
        return self.blocking and not self.grouped

    def shape(self, size: int, rank: int, ranks: int) -> tuple[int, ...]:
        row = {"transposed": (ROW,), "channels_last": IMAGE}.get(self.strides, ())
        rows = size // torch.empty(0, dtype=getattr(torch, self.dtype)).element_size() // math.prod(row)
        if self.kind == "alltoall":
            rows -= rows % ranks
        return (rows + self.uneven * rank, *row)

    def splits(self, rows: int, ranks: int) -> list[int]:
        """The rows that each rank gets of an alltoall's or a reducescatter's input."""
        share, left = divmod(rows, ranks)
        if self.kind == "alltoall":
            return [share + left] + [share] * (ranks - 1)
        return [share + (rank < left) for rank in range(ranks)]

    def ways(self, library: Any, team: Team) -> dict[Way, Samples]:
        interface = library.interface(self.interface, team)
        if interface is None:
            return {}
        ways = library.ways_to_call(self, interface)
        return {name: self._samples(interface.prepare(way), interface, team) for name, way in ways.items()}

    def _samples(self, call: interfaces.Call, interface: interfaces.Interface, team: Team) -> Samples:
        members = self.members or tuple(range(team.size))
        if team.rank not in members:
            while True:
                team.time(lambda: None)
                team.check(True, "")
                yield {}
        rank, dtype = members.index(team.rank), getattr(torch, self.dtype)
        streams = [Stream.of_rank(member, dtype) for member in members]
        reduced = self._reduced(streams)
        expected = {size: self._expected(size, rank, streams, reduced) for size in set(self.sizes)}
        tensors = [self._empty(self.shape(size, rank, len(members)), dtype) for size in self.sizes]
        for shift in itertools.count():
            for start, tensor in enumerate(tensors, shift):
                staged = tensor if tensor.is_contiguous() else torch.empty(tensor.shape, dtype=dtype)
                streams[rank].write(staged.view(-1), start)
                if staged is not tensor:
                    tensor.copy_(staged)
            inputs = [interface.give(tensor) for tensor in tensors]
            seconds, results = team.time_result(functools.partial(call, inputs))
            right = len(results) == len(inputs) and all(
                holds(interface.take(result), [Stretch(s, start + at, n) for s, at, n in expected[size]])
                for (start, size), result in zip(
                    enumerate(self.sizes, shift), inputs if self.in_place else results
                )
                if expected[size]
            )
            del results
            team.check(right, f"a wrong result of {self.function}")
            yield {"seconds": seconds / (len(tensors) if self.in_turn else 1), "payload": sum(self.sizes)}

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self.strides == "transposed":
            return torch.empty(shape[::-1], dtype=dtype).T
        if self.strides == "sliced":
            return torch.empty(2 * shape[0], dtype=dtype)[::2]
        if self.strides == "channels_last":
            return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)
        return torch.empty(shape, dtype=dtype)

    def _reduced(self, streams: Sequence[Stream]) -> Stream:
        terms = torch.stack([stream.period for stream in streams]).double() * self.prescale
        combine = {"Sum": "sum", "Average": "mean", "Min": "amin", "Max": "amax", "Product": "prod"}[self.op]
        return Stream(getattr(terms, combine)(0).to(streams[0].period.dtype))

    def _expected(self, size: int, rank: int, streams: Sequence[Stream], reduced: Stream) -> list[Stretch]:
        """This rank's result, counted from where the inputs start. Empty if it gets none."""
        shapes = [self.shape(size, each, len(streams)) for each in range(len(streams))]
        whole = [Stretch(stream, 0, math.prod(shape)) for stream, shape in zip(streams, shapes)]

        def share(stream: Stream, shape: tuple[int, ...]) -> Stretch:
            lengths = [rows * math.prod(shape[1:]) for rows in self.splits(shape[0], len(streams))]
            return Stretch(stream, sum(lengths[:rank]), lengths[rank])

        total = [whole[rank]._replace(stream=reduced)]
        return {
            "allreduce": total,
            "reduce": total if rank == ROOT else [],
            "allgather": whole,
            "gather": whole if rank == ROOT else [],
            "broadcast": [whole[ROOT]],
            "send": [whole[0]] if rank == 1 else [],
            "alltoall": list(map(share, streams, shapes)),
            "reducescatter": [share(reduced, shapes[rank])],
        }[self.kind]
