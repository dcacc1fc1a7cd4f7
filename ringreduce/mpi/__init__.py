"""Finding and starting MPI. What differs between vendors lives in this package only."""

from ringreduce.mpi.startup import start

__all__ = ["start"]
