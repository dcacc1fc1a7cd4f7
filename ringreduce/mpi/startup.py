"""Starting MPI inside a rank."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from ringreduce.errors import RingreduceError
from ringreduce.settings import Settings

if TYPE_CHECKING:
    from mpi4py import MPI


def start(settings: Settings) -> MPI.Intracomm | None:
    """Return the world communicator, or None in a process that no launcher started."""
    if "mpi4py.MPI" not in sys.modules:
        if not {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"} & os.environ.keys():
            return None
        import mpi4py

        mpi4py.rc.finalize = False
        mpi4py.rc.thread_level = "multiple"
        os.environ.setdefault("OMPI_MCA_mtl", "^ofi")
        os.environ.setdefault("OMPI_MCA_btl", "^ofi")
        os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
    from mpi4py import MPI

    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise RingreduceError("This MPI was not started with MPI_THREAD_MULTIPLE.")
    return MPI.COMM_WORLD
