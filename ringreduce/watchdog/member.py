"""A rank's end of the watchdog: keeps its host's warden informed.

It outlasts shutdown(), because a rank that has left can still be frozen, or be waited for.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import logging
import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ringreduce._native import start_pulse
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.coordinator.request import Request
from ringreduce.settings import Settings
from ringreduce.transports.topology import Place
from ringreduce.watchdog import uncaught
from ringreduce.watchdog.activity import Activity
from ringreduce.watchdog.plan import VERDICT_VARIABLE, Message, Timing, encode
from ringreduce.watchdog.start import Introduction, or_go_without, start_wardens

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

log = logging.getLogger(__name__)

_DUMP_SIGNAL = signal.SIGRTMAX - 5

_member: Member | None = None


def timing_of(settings: Settings) -> Timing:
    stalls = not settings.stall_check_disable
    return Timing(
        warning=settings.stall_check_time_seconds if stalls else math.inf,
        deadlock=min(10.0, settings.stall_check_time_seconds / 3),
        shutdown=(stalls and settings.stall_shutdown_time_seconds) or math.inf,
        silence=settings.silence_seconds or math.inf,
        connect=min(10.0, settings.start_timeout),
    )


def attach(
    comm: Intracomm,
    settings: Settings,
    coordinators: Sequence[Coordinator],
    on_departure: Callable[[int], None],
) -> None:
    """Collective. `on_departure` is called, in any thread, with a rank that has left and is waited for."""
    global _member
    timing = timing_of(settings)
    wanted = timing.warning < math.inf or timing.silence < math.inf
    keeps = _member is not None and _member.fits(comm) and _member.timing == timing
    here = Place.here("")
    own = Introduction(
        here.hostname,
        (here.container, os.stat("/proc/self/ns/net").st_ino, os.geteuid()),
        os.getpid(),
        _member.secret if _member and keeps else None,
    )
    everyone = comm.allgather(own) if wanted else []
    if {each.earlier for each in everyone} != {own.earlier} or not keeps:
        if _member:
            _member.detach()
        _member = None
        if wanted:
            secret, address, leads = start_wardens(comm, timing, everyone)
            with or_go_without():
                _member = Member(comm, timing, secret, address, leads)
    if _member:
        _member.on_departure = on_departure
        _member.activity.enter(coordinators)
        _member.say({"kind": "joined"})


@contextlib.contextmanager
def starting(comm: Intracomm, request: Request) -> Iterator[None]:
    """Around the wait for the other ranks in init(), which is watched if they have been here before."""
    activity = _member.activity if _member and _member.fits(comm) else Activity(0)
    activity.starting = request
    try:
        yield
    finally:
        activity.starting = None


def note_shutdown() -> None:
    if _member:
        _member.on_departure = lambda rank: None
        _member.activity.leave()
        _member.say({"kind": "left", "generation": _member.activity.generation})


def note_script_end() -> None:
    if _member:
        _member.activity.script_ended = True


def note_exit_wanted(status: int) -> None:
    if _member:
        _member.say({"kind": "wants_exit", "code": status})


def note_exit() -> None:
    if _member:
        _member.say({"kind": "exiting"})


def blame(error: BaseException) -> int | None:
    """The rank whose leaving is the cause, unless the words come from another job, such as a child's."""
    named = uncaught.departed_rank(error)
    return named if not _member or named in _member.activity.departed() else None


def note_exception(error: BaseException) -> bool:
    """The rank is about to end for it. Returns whether a warden has been told."""
    words = {"summary": uncaught.summary(error), "where": uncaught.place(error), "blames": blame(error)}
    return _member is not None and _member.say({"kind": "raised", **words})


def await_inquest() -> None:
    """After note_exception(). Once this rank is gone, the launcher may kill those that waited for it."""
    if _member:
        _member.heard.wait(1)


class Member:
    def __init__(self, comm: Intracomm, timing: Timing, secret: bytes, address: str, leads: bool) -> None:
        self.timing, self.secret = timing, secret
        self.activity = Activity(comm.Get_size())
        self.on_departure: Callable[[int], None] = lambda rank: None
        self._group, self._leads = comm.Get_group(), leads
        self._saying = threading.RLock()  # A signal handler may call shutdown().
        self.heard = threading.Event()  # The judge has looked into a failure.
        self._detached = False
        self._talk, self._pulse = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        for purpose, line in ("talk", self._talk), ("pulse", self._pulse):
            line.settimeout(None)  # Whatever the program has made the default.
            line.connect(address)
            line.sendall(secret + encode([purpose, comm.Get_rank(), os.environ.get(VERDICT_VARIABLE)]))
        start_pulse(self._pulse.fileno(), timing.tick, _DUMP_SIGNAL)
        faulthandler.register(_DUMP_SIGNAL, self._pulse.fileno(), all_threads=True)
        threading.Thread(target=self._serve, name="ringreduce watchdog", daemon=True).start()

    def fits(self, comm: Intracomm) -> bool:
        from mpi4py import MPI

        return not self._detached and self._group.Compare(comm.Get_group()) == MPI.IDENT

    def say(self, message: Message) -> bool:
        try:
            with self._saying:
                self._talk.sendall(encode(message), socket.MSG_NOSIGNAL)
        except OSError:
            return False
        return True

    def detach(self) -> None:
        self._detached = True
        faulthandler.unregister(_DUMP_SIGNAL)
        self.say({"kind": "detached"})
        for line in self._talk, self._pulse:
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

    def close_descriptors(self) -> None:
        self._talk.close()
        self._pulse.close()

    def _serve(self) -> None:
        tick, looked, unread = self.timing.tick, time.monotonic(), b""
        orders = select.poll()
        orders.register(self._talk, select.POLLIN)
        with contextlib.suppress(OSError):
            while True:
                if orders.poll(1000 * max(0.0, looked + tick - time.monotonic())):
                    if not (more := self._talk.recv(1 << 16)):
                        break
                    *lines, unread = (unread + more).split(b"\n")
                    for line in lines:
                        self._obey(json.loads(line))
                if (elapsed := time.monotonic() - looked) >= tick:
                    looked += elapsed
                    # Time in which the whole process stood still is no time spent waiting.
                    if notice := self.activity.look(min(elapsed, 2 * tick)):
                        self.say(notice)
        if self._leads and not self._detached:
            log.warning("The watchdog's process on this host has ended. The job goes on without it.")

    def _obey(self, order: Message) -> None:
        if order["kind"] == "ask":
            if order["stacks"]:
                self.say(self.activity.glimpse(order))
            self.say(self.activity.answer(order))
        elif order["kind"] == "heard":
            self.heard.set()
        elif order["kind"] == "departed" and order["generation"] > self.activity.generation:
            self.on_departure(order["peer"])


def _disown() -> None:
    global _member
    member, _member = _member, None
    if member:
        member.close_descriptors()


os.register_at_fork(after_in_child=_disown)
