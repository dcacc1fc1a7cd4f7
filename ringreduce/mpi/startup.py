"""Starting MPI inside a rank."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
import socket
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from ringreduce.errors import RingreduceError
from ringreduce.mpi import alias, devices, launchers, library, tuning
from ringreduce.mpi.launchers import Launcher
from ringreduce.mpi.library import Library, Vendor
from ringreduce.settings import Settings

if TYPE_CHECKING:
    from mpi4py import MPI

_DAEMONS = {"prted", "prterun", "prte", "orted", "orterun", "hydra_pmi_proxy", "pmi_proxy"}
_log = logging.getLogger(__name__)
_started_by: int | None = None  # The process in which start() has succeeded.


def start(
    settings: Settings, choose: Callable[[MPI.Intracomm], MPI.Intracomm] = lambda world: world
) -> MPI.Intracomm | None:
    """Return the communicator chosen from the world, or None in a process that is no rank of a job.

    Every rank of that communicator must call it.
    """
    global _started_by
    launcher = launchers.detect(os.environ)
    if _is_child_of_rank():
        _log.warning("This process is a child of a rank, so it runs by itself as rank 0 of 1.")
        return None
    if "mpi4py.MPI" not in sys.modules:
        if not launcher:
            return None
        _load(launcher)
    from mpi4py import MPI

    if MPI.Is_finalized():
        raise RingreduceError("MPI has been finalised and cannot start again. Leave out MPI.Finalize().")
    if _started_by is not None:
        return choose(MPI.COMM_WORLD)
    together = not MPI.Is_initialized()  # Ranks leave MPI_Init at the same moment.
    if together:
        _initialise(settings.start_timeout, launcher)
    os.environ[launchers.OWNER] = f"{os.getpid()} {_job()}"
    _check(launcher)
    members = choose(MPI.COMM_WORLD)
    if not (launcher and launcher.one_host):
        from ringreduce.mpi import first_exchange

        first_exchange.make(members, _loaded_vendor(), settings.start_timeout, together)
    _started_by = os.getpid()
    return members


def _job() -> str:
    names = ("PMIX_NAMESPACE", "PMIX_RANK", "PMI_SIZE", "PMI_RANK", launchers.DESCRIPTOR)
    return ",".join(os.environ.get(name, "") for name in names)


def _is_child_of_rank() -> bool:
    """Whether the launcher's variables were meant for an ancestor that has used them already."""
    if _started_by is not None:
        return _started_by != os.getpid()
    pid, _, job = os.environ.get(launchers.OWNER, "").partition(" ")
    return job == _job() and pid != str(os.getpid())


def _load(launcher: Launcher) -> None:
    import mpi4py

    if not launcher.connects and not os.environ.get(library.VARIABLE):
        raise RingreduceError(
            f"srun started {launcher.size} tasks but gave MPI no way to connect them, so each would be "
            "rank 0. Use `srun --mpi=pmix`, or run `ringrun python ...` in the allocation without srun."
        )
    _check_descriptor(launcher)
    chosen = _library_for(launcher)
    defaults = tuning.safe_defaults(chosen, launcher.one_host)
    if not launcher.one_host and tuning.TCP_INCLUDE not in os.environ:
        defaults |= tuning.without_container_bridges()
    os.environ.update(tuning.unset(defaults, chosen, os.environ))
    os.environ[library.VARIABLE] = str(chosen.path)
    mpi4py.rc.initialize = False
    mpi4py.rc.finalize = False
    try:
        # By its path first: mpi4py's extension finds a library by name, and prefers one that is loaded.
        ctypes.CDLL(str(chosen.path), os.RTLD_LAZY)
        if chosen.vendor is Vendor.MPICH:
            alias.provide("libmpi.so.12", chosen.path)
        import mpi4py.MPI
    except (ImportError, OSError, RuntimeError) as error:
        raise RingreduceError(f"mpi4py cannot use {chosen}: {error}") from error


def _check_descriptor(launcher: Launcher) -> None:
    if descriptor := os.environ.get(launchers.DESCRIPTOR):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode):
                return
        raise RingreduceError(
            f"{launcher.name} started an ancestor of this process, and its connection (descriptor "
            f"{descriptor}) was not passed down. Call init() there, or start this one with close_fds=False."
        )


def _launchers_own() -> Iterator[Library]:
    """The libraries installed with the MPI daemon that is this process's ancestor."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 1:
            if (program := Path(f"/proc/{pid}/exe").readlink()).name in _DAEMONS:
                yield from library.beside(program)
                return
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _library_for(launcher: Launcher) -> Library:
    named = library.named_by_user()
    for candidate in [named] if named else chain(_launchers_own(), library.installed()):
        if launcher.vendor in (None, candidate.vendor):
            return candidate
    raise _mismatch(launcher, str(library.default()))


def _mismatch(launcher: Launcher, loaded: str) -> RingreduceError:
    return RingreduceError(
        f"This process was started by {launcher.name}, but mpi4py uses {loaded}, so every process would be "
        f"rank 0 of its own job. Start with ringrun, or set {library.VARIABLE} to the launcher's libmpi.so."
    )


def _tell_ringrun(launcher: Launcher | None, event: str) -> None:
    """Only ringrun can see that a rank for which MPI_Init waits has exited."""
    if launcher and (path := os.environ.get(launchers.INIT_PIPE)):
        # A rank in a container does not see the pipe.
        with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "w") as pipe:
            pipe.write(f"{event} {launcher.rank}\n")


def _initialise(patience: float, launcher: Launcher | None) -> None:
    from mpi4py import MPI

    def remind() -> None:
        where, advice = socket.gethostname(), ""
        if not (launchers.INIT_PIPE in os.environ or (launcher and launcher.one_host)):
            where, advice = devices.summary(), f" If all have: {tuning.interface_advice(_loaded_vendor())}"
        _log.warning(
            f"MPI has been starting for {patience:g} s on {where}. "
            f"Some rank has not called init() yet.{advice}"
        )

    # MPI_Init waits for every rank, and one that is only slow must not be killed. It is called through
    # ctypes, which releases the GIL, so that the wait is at least not silent.
    reminder = threading.Timer(patience, remind)
    reminder.daemon = True
    reminder.start()
    _tell_ringrun(launcher, "enters")
    status = ctypes.CDLL(MPI.__file__).MPI_Init_thread(
        None, None, MPI.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())
    )
    _tell_ringrun(launcher, "leaves")
    reminder.cancel()
    if status:
        raise RingreduceError(f"MPI_Init_thread failed on {socket.gethostname()} with code {status}.")
    for communicator in (MPI.COMM_SELF, MPI.COMM_WORLD):
        communicator.Set_errhandler(MPI.ERRORS_RETURN)  # As mpi4py does, to raise exceptions.


def _loaded_vendor() -> Vendor:
    from mpi4py import MPI

    return Vendor.OPEN_MPI if MPI.get_vendor()[0] == "Open MPI" else Vendor.MPICH


def _check(launcher: Launcher | None) -> None:
    from mpi4py import MPI

    if launcher and launcher.size not in (None, MPI.COMM_WORLD.size):
        name, version = MPI.get_vendor()
        raise _mismatch(launcher, f"{name} {'.'.join(map(str, version))}")
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise RingreduceError(
            "MPI runs without MPI_THREAD_MULTIPLE, which ringreduce needs. Leave mpi4py.rc.thread_level at "
            "'multiple', call MPI.Init_thread() and not MPI.Init(), and use an MPI built with thread support."
        )
