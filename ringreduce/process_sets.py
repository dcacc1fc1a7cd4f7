"""Subsets of the ranks that run collectives among themselves."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.errors import name_ranks

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

NOT_INITIALIZED = "ringreduce has not been initialized; call init() first."


class ProcessSet:
    """Ranks of the job, or an mpi4py communicator. Register it with init() or add_process_set()."""

    def __init__(self, ranks_or_comm: Iterable[int] | Intracomm) -> None:
        self.process_set_id: int | None = None
        self.mpi_comm: Intracomm | None = None
        self.ranks: list[int] | None = None
        if isinstance(ranks_or_comm, Iterable):
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        elif hasattr(ranks_or_comm, "Get_group"):
            self.mpi_comm = ranks_or_comm
        else:
            raise ValueError(f"A ProcessSet takes a list of ranks or a communicator, not {ranks_or_comm!r}.")
        self._coordinator: Coordinator | None = None
        self._job_rank = 0

    def size(self) -> int | None:
        """None until the set is registered."""
        return None if self.process_set_id is None else len(self.ranks or ())

    def rank(self) -> int | None:
        """This process's place within the set. None until the set is registered."""
        return None if self.process_set_id is None else self.coordinator().group.rank

    def included(self) -> bool | None:
        """None until the set is registered."""
        return None if self.process_set_id is None else self._coordinator is not None

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm={self.mpi_comm})"
        )

    def __deepcopy__(self, memo: object) -> ProcessSet:
        return self

    def __reduce__(self) -> tuple[object, ...] | str:
        """Modules and optimizers that hold one can be pickled."""
        return "global_process_set" if self is global_process_set else (find, (self.ranks,))

    def coordinator(self) -> Coordinator:
        if self._coordinator is not None:
            return self._coordinator
        if global_process_set.process_set_id is None:
            raise ValueError(NOT_INITIALIZED)
        rank = global_process_set._job_rank
        if self.process_set_id is None:
            raise ValueError(
                f"rank {rank}: {self} is not registered. Pass it to init(process_sets=[...]), "
                "or to add_process_set() on every rank."
            )
        raise ValueError(
            f"rank {rank} is not in the process set of {name_ranks(self.ranks or ())}. "
            "Make the call only where process_set.included() is true."
        )

    def register(self, number: int, ranks: list[int], job_rank: int, coordinator: Coordinator | None) -> None:
        self.process_set_id, self.ranks = number, ranks
        self._job_rank, self._coordinator = job_rank, coordinator
        registered.append(self)

    def unregister(self) -> Coordinator | None:
        coordinator, self._coordinator, self.process_set_id = self._coordinator, None, None
        registered.remove(self)
        return coordinator


global_process_set = ProcessSet([])
registered: list[ProcessSet] = []


def find(ranks: list[int]) -> ProcessSet:
    """The registered set of these ranks, or else a new one. Pickles refer to it by name."""
    return next((each for each in registered if each.ranks == ranks), ProcessSet(ranks))
