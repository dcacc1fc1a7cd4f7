"""The ranks' own line to each other, so that no library under test lines up or checks its own samples."""

from __future__ import annotations

import os
import time
from typing import Any, Callable

import torch


class Team:
    """Make it after the library has started, which leaves loading and initialising MPI to the library."""

    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self._comm = MPI.COMM_WORLD.Dup()
        self.rank = self._comm.rank
        self.size = self._comm.size

    def time(self, work: Callable[[], object]) -> float:
        """Start `work` on all ranks together. Returns the slowest rank's seconds, once all have finished."""
        return self.time_result(work)[0]

    def time_result(self, work: Callable[[], Any]) -> tuple[float, Any]:
        self.largest(0)
        start = time.perf_counter()
        result = work()
        return self.largest(time.perf_counter() - start), result

    def check(self, right: bool, wrong: str) -> None:
        """No rank goes on, and so no sample counts, unless all are right."""
        if not right:
            raise AssertionError(f"rank {self.rank} got {wrong}")
        self.largest(0)

    def largest(self, value: float) -> float:
        return float(self._reduce(torch.tensor([value], dtype=torch.float64), self._mpi.MAX))

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return (self._reduce(values.double(), self._mpi.SUM) / self.size).to(values.dtype)

    def _reduce(self, values: torch.Tensor, op: Any) -> torch.Tensor:
        result = torch.empty_like(values)
        request = self._comm.Iallreduce(values.numpy(), result.numpy(), op)
        while not request.Test():
            os.sched_yield()  # A rank that is still being timed may need this core.
        return result
