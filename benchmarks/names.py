"""What the libraries, the columns of a report and the frameworks are called."""

from __future__ import annotations

from typing import Union

OURS, HOROVOD, GLOO, MPI4PY, MIRRORED = "ringreduce", "horovod", "gloo", "mpi4py", "mirrored"
LIBRARIES = (OURS, HOROVOD, GLOO, MPI4PY, MIRRORED)

# Ways that do other work than their library's usual ones, and so are not pooled with them.
ZERO, HOOK, REUSED = "zero", "hook", "reused"
LIBRARY_OF = {ZERO: GLOO, HOOK: GLOO, REUSED: MPI4PY}

TITLES = {
    OURS: "ringreduce",
    HOROVOD: "Horovod",
    GLOO: "gloo / DDP",
    ZERO: "DDP with ZeRO",
    HOOK: "DDP with its hook",
    MPI4PY: "bare mpi4py",
    REUSED: "mpi4py, reused buffer",
    MIRRORED: "MultiWorkerMirrored",
}

# A way's name, or a column of its own and the name.
Way = Union[str, tuple[str, str]]

# Each has launches of its own, so that another's threads are not in the way.
TORCH, TENSORFLOW, KERAS_TORCH, KERAS_JAX = "torch", "tensorflow", "keras_torch", "keras_jax"
FRAMEWORKS = {
    TORCH: (OURS, HOROVOD, GLOO, MPI4PY),
    TENSORFLOW: (OURS, HOROVOD, MIRRORED),
    KERAS_TORCH: (OURS, GLOO),
    KERAS_JAX: (OURS,),
}
