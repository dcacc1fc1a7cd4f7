"""gather and reduce: only the root gets the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ringreduce.collectives.alltoall import Alltoall
from ringreduce.collectives.broadcast import check_root
from ringreduce.collectives.framework import Description, Framework
from ringreduce.collectives.operands import rows_of, signature_of, with_free_rows
from ringreduce.collectives.reducescatter import Reducescatter
from ringreduce.transports.group import Group


class Gather(Alltoall):
    """An alltoall in which all rows go to one rank."""

    collective = "gather"

    def __init__(self, framework: Framework, group: Group, tensors: Sequence[Any], root_rank: int) -> None:
        (description,) = self._unpack(framework, tensors, writable=False)
        root, rows = check_root(root_rank, group), rows_of(description)
        self.splits = [rows if rank == root else 0 for rank in group.ranks]
        self.signature = signature_of(self.collective, (with_free_rows(description),), root=root)

    def gradient_rule(self, group: Group) -> None:
        return None


class Reduce(Reducescatter):
    """A reducescatter in which one rank's share is everything."""

    collective = "reduce"

    def __init__(
        self, framework: Framework, group: Group, tensors: Sequence[Any], root_rank: int, *how: Any
    ) -> None:
        self._root = check_root(root_rank, group)
        super().__init__(framework, group, tensors, *how)

    def gradient_rule(self, group: Group) -> None:
        return None

    def _deal(self, description: Description, group: Group) -> tuple[Sequence[int], list[int]]:
        shape = description[1] if group.job_rank == self._root else (0,)
        return shape, [int(rank == self._root) for rank in group.ranks]
