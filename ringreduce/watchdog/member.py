"""A rank's end of the watchdog: starts its host's warden, and keeps it informed.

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
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ringreduce._native import start_pulse
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.coordinator.request import Request
from ringreduce.mpi import devices, launchers, tuning
from ringreduce.mpi.library import Vendor
from ringreduce.settings import Settings
from ringreduce.transports.topology import Place, Topology
from ringreduce.watchdog.activity import Activity
from ringreduce.watchdog.plan import SECRET_BYTES, VERDICT_VARIABLE, Message, Plan, Timing, encode

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

log = logging.getLogger(__name__)

_DUMP_SIGNAL = signal.SIGRTMAX - 5
_WARDEN = "import sys; sys.path.append(sys.argv[1]); from ringreduce.watchdog.warden import main; main()"

_member: Member | None = None


class Introduction(NamedTuple):
    hostname: str
    neighbourhood: tuple[object, ...]  # Ranks that share it can reach one warden without a network.
    pid: int
    earlier: object  # The same on all ranks if they can keep the watchdog that they have.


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
        _member = _start(comm, timing, everyone) if wanted else None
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


def note_exit() -> None:
    if _member:
        _member.say({"kind": "exiting"})


def note_exception(error: BaseException) -> bool:
    """The rank is about to end for it. Returns whether a warden has been told."""
    if not _member:
        return False
    frames = traceback.extract_tb(error.__traceback__)
    summary = "".join(traceback.format_exception_only(error)).strip()
    where = f"{os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    departed = _member.activity.departed()
    # By its words, because a framework may have turned the PeerLeftError into an error of its own.
    blames = departed if f"because rank {departed} has exited" in summary else None
    return _member.say({"kind": "raised", "summary": summary[:2000], "where": where, "blames": blames})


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
            self.say(self.activity.answer(order))
        elif order["kind"] == "heard":
            self.heard.set()
        elif order["kind"] == "departed" and order["generation"] > self.activity.generation:
            self.on_departure(order["peer"])


def _start(comm: Intracomm, timing: Timing, everyone: list[Introduction]) -> Member | None:
    """Collective, also where it fails."""
    topology = Topology((each.neighbourhood for each in everyone), comm.Get_rank())
    secret = os.urandom(SECRET_BYTES)
    address = f"\0ringreduce-{os.urandom(12).hex()}"  # Abstract, so that it leaves no file behind.
    leads, addresses, port = topology.local_rank == 0, [], 0
    with contextlib.ExitStack() as listeners:
        local = network = None
        with _or_go_without():
            if leads:
                local = listeners.enter_context(socket.socket(socket.AF_UNIX))
                local.bind(address)
                local.listen(socket.SOMAXCONN)
            if topology.rank == 0 and len(topology.hosts) > 1:
                addresses = _own_addresses()
                only = addresses[0] if len(addresses) == 1 else ""
                network = listeners.enter_context(socket.create_server((only, 0), backlog=socket.SOMAXCONN))
                port = network.getsockname()[1]
        offers = comm.allgather((secret, address, addresses, port) if leads else None)
        secret, _, addresses, port = offers[0]
        with _or_go_without():
            if local:
                hosts = [(everyone[ranks[0]].hostname, ranks) for ranks in topology.hosts]
                pids = [everyone[rank].pid for rank in topology.local_ranks]
                if topology.host:  # An address that this host has too most likely leads back to it.
                    own = {each.address for each in devices.interfaces()}
                    addresses = [each for each in addresses if each not in own] or addresses
                descriptors = local.fileno(), network.fileno() if network else None
                place = hosts, topology.host, pids
                _spawn(Plan(secret.hex(), timing, _is_abrupt(), *place, addresses, port, *descriptors))
    with _or_go_without():
        return Member(comm, timing, secret, offers[topology.local_ranks[0]][1], leads)
    return None


@contextlib.contextmanager
def _or_go_without() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning(
            f"The watchdog cannot start ({error}). The job goes on, but a hang will not be explained."
        )


def _is_abrupt() -> bool:
    launcher = launchers.detect(os.environ)
    return bool(launcher and launcher.vendor is Vendor.MPICH and "RINGREDUCE_RANK" not in os.environ)


def _own_addresses() -> list[str]:
    """Those of the interfaces that MPI was told to use, so that a cut link cuts the watchdog's too."""
    interfaces = devices.interfaces()
    names = os.environ.get(tuning.TCP_INCLUDE, "").split(",")
    chosen = [each for each in interfaces if each.name in names or each.subnet in names]
    real = [each for each in interfaces if not each.name.startswith(devices.CONTAINER_BRIDGES)]
    return [each.address for each in chosen or real or interfaces]


def _spawn(plan: Plan) -> None:
    """As nobody's child, and in a session of its own: what stops or kills a rank must not reach it."""
    with open(os.memfd_create("warden's plan"), "w+b") as file:  # Arguments are public, and it has a secret.
        file.write(encode(plan))
        file.seek(0)
        descriptors = [file.fileno(), plan.local_listener, *filter(None, [plan.network_listener])]
        warden = [
            sys.executable,
            "-I",
            "-S",
            "-c",
            _WARDEN,
            str(Path(__file__).parents[2]),
            str(file.fileno()),
        ]
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *warden],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
        )


def _disown() -> None:
    global _member
    member, _member = _member, None
    if member:
        member.close_descriptors()


os.register_at_fork(after_in_child=_disown)
