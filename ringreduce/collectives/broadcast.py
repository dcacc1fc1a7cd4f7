"""broadcast: every rank gets the root's tensors."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from ringreduce.collectives import gradients
from ringreduce.collectives.framework import Framework
from ringreduce.collectives.operands import SameShapeRequest, signature_of
from ringreduce.errors import name_ranks
from ringreduce.transports.group import Group


def check_root(root_rank: int, group: Group, argument: str = "root_rank") -> int:
    """Roots are given as ranks of the job, also within a process set."""
    if not hasattr(root_rank, "__index__") or operator.index(root_rank) not in group.ranks:
        raise ValueError(f"{argument} must be one of {name_ranks(group.ranks)}, not {root_rank!r}.")
    return operator.index(root_rank)


class Broadcast(SameShapeRequest):
    collective = "broadcast"

    def __init__(
        self,
        framework: Framework,
        group: Group,
        tensors: Sequence[Any],
        root_rank: int,
        in_place: bool = False,
        purpose: str = "",
    ) -> None:
        described = self._unpack(framework, tensors, in_place)
        self.signature = signature_of(
            self.collective, described, root=check_root(root_rank, group), purpose=purpose, fusable=True
        )
        self._make_results(tensors, in_place)

    def gradient_rule(self, group: Group) -> gradients.Rule | None:
        is_root = group.job_rank == self.signature.root
        return None if self._in_place else partial(gradients.broadcast, is_root=is_root)

    @classmethod
    def run(cls, batch: Sequence[Broadcast], group: Group) -> None:
        root = group.ranks.index(batch[0].signature.root)
        for _, device, indices in batch[0].signature.journeys:
            transport = group.transport(device)
            source, target = cls.buffers(batch, indices)
            transport.broadcast(source if group.rank == root else target, root)
            if group.rank == root:
                transport.memory.copy(target, source)
        cls.write_back(batch)


class Publish(SameShapeRequest):
    """A broadcast in place, in which each tensor has a root of its own: an index into the group."""

    collective = "publish"

    def __init__(self, framework: Framework, group: Group, tensors: Sequence[Any], roots: list[int]) -> None:
        described = self._unpack(framework, tensors, writable=True)
        purpose = f"roots with the digest {zlib.crc32(repr(roots).encode()):08x}"
        self.signature = signature_of(self.collective, described, purpose=purpose)
        self._roots = roots
        self._make_results(tensors, in_place=True)

    @classmethod
    def run(cls, batch: Sequence[Publish], group: Group) -> None:
        (request,) = batch
        for (_, device), indices in request.signature.kinds.items():
            by_root: list[list[int]] = [[] for _ in range(group.size)]
            for index in indices:
                by_root[request._roots[index]].append(index)
            parts = [cls.buffers(batch, each)[0] for each in by_root]
            group.transport(device).allgather(parts[group.rank], parts)
        cls.write_back(batch)
