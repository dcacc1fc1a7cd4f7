"""MPI point-to-point messages, and waiting for them without burning a core.

It has every private name of mpi4py's that we lean on. tests/test_mpi_assumptions.py fails if one changes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ringreduce._native import Buffer, MpiLibrary

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

CONSENSUS_TAG = 0
ALLTOALL_TAG = 1
FIRST_TRACK_TAG = 2


@functools.cache
def mpi_library() -> MpiLibrary:
    from mpi4py import MPI

    return MpiLibrary(MPI.__file__, MPI._sizeof(MPI.Request), MPI._sizeof(MPI.Status))


class Wire:
    def __init__(self, comm: Intracomm) -> None:
        from mpi4py import MPI  # Importing it starts MPI, which a job of one rank does without.

        self.comm = comm
        self.allocate_forever: Callable[[int], Any] = MPI.Alloc_mem
        self._view = MPI.buffer.fromaddress
        self._address = MPI._addressof
        self._library = mpi_library()

    @staticmethod
    def usable() -> bool:
        """False once the program has finalised MPI itself."""
        from mpi4py import MPI

        return not MPI.Is_finalized()

    def send(self, contiguous: Buffer, peer: int, tag: int) -> Request:
        return self.comm.Isend(self._view(*contiguous.runs()[0]), peer, tag)

    def receive(self, contiguous: Buffer, peer: int, tag: int) -> Request:
        return self.comm.Irecv(self._view(*contiguous.runs()[0]), peer, tag)

    def wait_some(
        self, requests: Iterable[Request], timeout: float = math.inf, waited: float = 0
    ) -> list[int]:
        return self._library.wait_some(list(map(self._address, requests)), timeout, waited)

    def wait(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._library.wait_some((self._address(request),), math.inf, 0)
