"""The rank of a trial job, with which ringrun proves that real traffic crosses the chosen transport."""

import sys

from ringreduce import mpi, settings
from ringreduce.errors import RingreduceError

if __name__ == "__main__":
    try:
        mpi.start(settings.load())  # Its first exchange is the proof.
    except RingreduceError as error:
        sys.exit(str(error))
    from mpi4py import MPI

    MPI.Finalize()
