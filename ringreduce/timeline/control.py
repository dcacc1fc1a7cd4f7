"""Starts and stops the recordings of one job."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ringreduce.settings import Settings

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class Timeline:
    def __init__(self, comm: Intracomm | None, hostname: str, settings: Settings) -> None:
        """Takes over `comm`."""
        self._comm = comm

    def follow_settings(self) -> None:
        pass

    def close(self, abandon: bool) -> None:
        pass
