"""How a rank's process ends: with success it waits for the others, and with failure it ends the job."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType

from ringreduce._native import exit_after
from ringreduce.errors import PeerLeftError
from ringreduce.transports.wire import mpi_library
from ringreduce.watchdog import member, uncaught
from ringreduce.watchdog.plan import AFTERMATH_SECONDS

# After an uncaught exception, exit handlers get this long, and other threads cannot hold the job up.
_GRACE_SECONDS = 3.0
# A rank that fails only because another has left lets that one's status reach the launcher first.
# The watchdog ends it meanwhile, with one report in place of a traceback from every rank.
_DEFERENCE_SECONDS = 2.0

_owner: int | None = None
_has_peers = False
_failed = False


def install(stop: Callable[[bool], None], uses_mpi: bool) -> None:
    """`stop(abandon)` is called at exit, in this process and not in those that it forks."""
    global _owner, _has_peers
    if _owner is not None:
        return
    _owner = os.getpid()
    atexit.register(_at_exit, stop)
    if not uses_mpi:
        return
    from mpi4py.MPI import COMM_WORLD

    if _finalizing_is_ours():
        mpi_library().finalize_at_successful_exit()
    _has_peers = COMM_WORLD.Get_size() > 1
    if _has_peers:
        sys.excepthook = _ending_the_job(sys.excepthook)
        uncaught.follow_exits()
        # Unlike atexit's handlers, it runs before Python waits for the other threads.
        with contextlib.suppress(RuntimeError):  # The script has ended already.
            threading._register_atexit(_at_script_end, stop)  # type: ignore[attr-defined]


def forbid_success() -> None:
    """Peers are stuck in a transfer with this rank, so its exit must end the job."""
    if _has_peers:
        _abort_at_exit()


def _at_script_end(stop: Callable[[bool], None]) -> None:
    if os.getpid() == _owner:
        member.note_script_end()
        if not _failed and (error := uncaught.of_script()):  # A later excepthook has replaced ours.
            _fail(error, report=lambda: None)
        elif not _failed and (status := uncaught.exit_status()) and _threads_remain():
            # The rank is going to fail. Its threads may finish their work, but no peer waits for them.
            member.note_exit_wanted(status)
            stop(False)


def _threads_remain() -> bool:
    return any(not each.daemon and each is not threading.current_thread() for each in threading.enumerate())


def _at_exit(stop: Callable[[bool], None]) -> None:
    if os.getpid() == _owner:
        stop(_failed)
        member.note_exit()


def _finalizing_is_ours() -> bool:
    import mpi4py

    return mpi4py.rc.finalize is False


def _abort_at_exit() -> None:
    from mpi4py.run import set_abort_status

    set_abort_status(1)


ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]


def _ending_the_job(report: ExceptHook) -> ExceptHook:
    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if os.getpid() == _owner:
            _fail(error, lambda: report(kind, error, traceback))
        else:
            report(kind, error, traceback)

    return hook


def _fail(error: BaseException, report: Callable[[], object]) -> None:
    global _failed
    if hasattr(sys, "ps1"):  # A prompt goes on after an exception.
        report()
        return
    _failed = True
    watched = member.note_exception(error)
    try:
        if isinstance(error, PeerLeftError) or member.blame(error) is not None:
            _flush()
            time.sleep(_DEFERENCE_SECONDS + watched * AFTERMATH_SECONDS)
        report()
    finally:
        _flush()
        if watched:
            member.await_inquest()
        if not _finalizing_is_ours():  # mpi4py would wait for the other ranks.
            _abort_at_exit()
        exit_after(_GRACE_SECONDS, 1)


def _flush() -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be None, broken or closed.
        sys.stdout.flush()
