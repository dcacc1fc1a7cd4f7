"""What started this process, as told by the variables that launchers set."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ringreduce.mpi.library import Vendor

OWNER = "RINGREDUCE_MPI_OWNER"  # Set by the process that took the rank, so that its children know better.
DESCRIPTOR = "PMI_FD"  # Hydra and srun --mpi=pmi2 reach the rank through this inherited descriptor.
INIT_PIPE = "RINGRUN_INIT"  # Where a rank tells ringrun's agent that it enters or leaves MPI_Init.

_IDENTITY = (
    *(OWNER, INIT_PIPE),
    *("OMPI_COMM_WORLD_", "OMPI_UNIVERSE_SIZE", "OMPI_MCA_ess", "OMPI_MCA_orte_", "PRTE_LAUNCHED"),
    *("PMIX_NAMESPACE", "PMIX_RANK", "PMIX_ID", "PMIX_SERVER_", "PMIX_HOSTNAME", "PMIX_DSTORE_"),
    *("PMI_", "MPI_LOCAL"),
    *("SLURM_STEP", "SLURM_PROCID", "SLURM_LOCALID"),
)


@dataclass(frozen=True)
class Launcher:
    name: str
    vendor: Vendor | None  # None: it does not say.
    size: int | None
    rank: int | None
    local_size: int | None = None
    local_rank: int | None = None
    connects: bool = True  # Whether it gives MPI a way to find the other ranks.

    @property
    def one_host(self) -> bool:
        return self.size is not None and self.local_size == self.size


def detect(environ: Mapping[str, str]) -> Launcher | None:
    def numbers(*names: str) -> list[int | None]:
        return [int(environ[name]) if environ.get(name, "").isdigit() else None for name in names]

    if "OMPI_COMM_WORLD_SIZE" in environ:
        names = (f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))
        size, rank, local_size, local_rank = numbers(*names)
        return Launcher("Open MPI's mpiexec", Vendor.OPEN_MPI, size, rank, local_size, local_rank)
    if "MPI_LOCALNRANKS" in environ:
        size, rank, local_size, local_rank = numbers(
            "PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"
        )
        return Launcher("MPICH's mpiexec", Vendor.MPICH, size, rank, local_size, local_rank)

    size, rank = numbers("SLURM_STEP_NUM_TASKS", "SLURM_PROCID")
    if size == 1 or (size and "SLURM_PTY_PORT" in environ):
        return None  # One task, or an interactive shell.
    if "PMIX_RANK" in environ:
        return Launcher("srun --mpi=pmix" if size else "a PMIx launcher", None, size, rank)
    if "PMI_SIZE" in environ:
        name = "srun --mpi=pmi2" if size else "a PMI launcher"
        size, rank = numbers("PMI_SIZE", "PMI_RANK")
        return Launcher(name, Vendor.MPICH, size, rank)
    return Launcher("srun", None, size, rank, connects=False) if size else None


def without_identity(environ: Mapping[str, str]) -> dict[str, str]:
    """Drop the variables that make a process a rank, so that a job can start inside another."""
    return {name: value for name, value in environ.items() if not name.startswith(_IDENTITY)}
