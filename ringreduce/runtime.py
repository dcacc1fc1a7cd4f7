"""init(), shutdown(), and the questions that a rank asks about its job."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ringreduce import exits, log, mpi, settings
from ringreduce.job import Job
from ringreduce.process_sets import NOT_INITIALIZED, ProcessSet, global_process_set

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_job: Job | None = None


def init(
    comm: Sequence[int] | Intracomm | None = None, process_sets: Sequence[ProcessSet] | str | None = None
) -> None:
    """Join the job. Every rank calls it; further calls do nothing until shutdown().

    `comm`, a list of MPI ranks or an mpi4py communicator, limits the job to those processes.
    `process_sets` are registered at once. Sets can always be added later, with or without "dynamic".
    """
    global _job
    if _job is not None:
        return
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f"process_sets must be a list of ProcessSet or 'dynamic', not {process_sets!r}.")
    chosen = settings.load()
    members = mpi.start(chosen, lambda world: _members(world, comm))
    if members is None and isinstance(comm, Iterable):
        _check_ranks(list(comm) or [0], 0, 1)
    exits.install(_stop, uses_mpi=members is not None)
    _job = Job(members, chosen)
    if members is not None and isinstance(comm, Iterable) and list(comm):
        members.Free()  # The job has its own copy, and MPI has only so many.
    log.configure(chosen, _job.rank)
    _job.timeline.follow_settings()
    try:
        for process_set in () if isinstance(process_sets, str) else process_sets or ():
            if process_set is not global_process_set:
                add_process_set(process_set)
    except ValueError:  # Every rank raises it, and may try again.
        shutdown()
        raise


def shutdown() -> None:
    """Leave the job, without waiting for the other ranks. Exiting does the same."""
    _stop(abandon=False)


def is_initialized() -> bool:
    return _job is not None


def current_job() -> Job:
    if _job is None:
        raise ValueError(NOT_INITIALIZED)
    return _job


def rank() -> int:
    """This process's number in the job, from 0."""
    return current_job().rank


def size() -> int:
    """The number of ranks in the job."""
    return current_job().size


def local_rank() -> int:
    """This rank's place among the ranks on its host."""
    return current_job().topology.local_rank


def local_size() -> int:
    """The number of ranks on this host."""
    return len(current_job().topology.local_ranks)


def cross_rank() -> int:
    """This rank's place among the ranks that have its local rank."""
    return current_job().topology.lane(local_rank()).index(rank())


def cross_size() -> int:
    """The number of hosts that have a rank with this local rank."""
    return len(current_job().topology.lane(local_rank()))


def is_homogeneous() -> bool:
    """Whether every host has the same number of ranks."""
    return len({len(ranks) for ranks in current_job().topology.hosts}) == 1


def add_process_set(process_set: ProcessSet | Iterable[int] | Intracomm) -> ProcessSet:
    """Register a process set. Every rank of the job calls it, members or not."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    current_job().add(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Every rank of the job calls it. False for the global set, and for one that is not registered."""
    return current_job().remove(process_set)


def _members(world: Intracomm, comm: Sequence[int] | Intracomm | None) -> Intracomm:
    if comm is None or isinstance(comm, Iterable):
        ranks = [] if comm is None else list(comm)
        if not ranks:
            return world
        _check_ranks(ranks, world.Get_rank(), world.Get_size())
        return world.Create_group(world.Get_group().Incl(ranks))
    if not hasattr(comm, "Get_group") or not comm:
        raise ValueError(
            f"init: comm must be a list of ranks or a communicator with this rank, not {comm!r}."
        )
    return comm


def _check_ranks(ranks: list[int], me: int, available: int) -> None:
    if me not in ranks or len(set(ranks)) < len(ranks) or not set(ranks) <= set(range(available)):
        raise ValueError(
            f"init on rank {me}: comm must list distinct ranks from 0 to {available - 1}, this one among "
            f"them, not {ranks}. Call init() only on the ranks that take part."
        )


def _stop(abandon: bool) -> None:
    global _job
    job, _job = _job, None
    if job is not None:
        job.close(abandon)
        if any(coordinator.broken for coordinator in job.coordinators):
            exits.forbid_success()


def _disown() -> None:
    for coordinator in _job.coordinators if _job else ():
        coordinator.disown()


os.register_at_fork(after_in_child=_disown)
