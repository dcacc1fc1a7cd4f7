"""The background thread of one process set, and how callers hand work to it and wait for it."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

from ringreduce._native import PeerLeft, ask_for_short_turns, count_waiting_callers, mark_background_thread
from ringreduce.coordinator import observer
from ringreduce.coordinator.request import Pending, Request, Site, describe_site, find_call_site
from ringreduce.coordinator.rounds import Rounds
from ringreduce.errors import PeerLeftError, RingreduceError
from ringreduce.settings import Settings
from ringreduce.transports.group import Group

# A blocking caller runs the round itself, which saves two thread switches. It hands a longer wait
# to the thread, and then sleeps where Ctrl-C and signal handlers can do no harm.
_CALLER_PATIENCE = 0.005
_THREAD_PATIENCE = 0.2

# When every rank has requests and none match, rounds repeat ever more slowly, from 20 us to 20 ms.
_PAUSES = [0, 0, *(20e-6 * 1.25**step for step in range(32))]

# Every thread that has ever submitted, with the kernel's id for it. The watchdog expects more from them.
submitters: dict[int, int] = {}


class Coordinator:
    def __init__(
        self, group: Group, settings: Settings, connect: Callable[[float], None] | None = None
    ) -> None:
        """A group that is not yet connected comes with `connect`, which tries for so many seconds."""
        self._connect = connect
        self.is_pair = connect is not None
        self.group = group
        self.stranded: tuple[int, Pending] | None = None  # A rank that left, and what failed for it.
        self.broken = False  # It stopped in the middle of a transfer, where peers may still wait.
        self.rounds = Rounds(group, settings, self._finish)
        self._driving = threading.Lock()  # Held by the thread that advances the rounds.
        self._driver: int | None = None  # That thread, if it is a caller.
        self._driven: Request | None = None  # What that caller waits for.
        self.spares: dict[str | None, Any] = {}  # By name: requests that are done with, to be used again.
        self._unfinished: dict[Request, None] = {}
        self._in_flight: dict[str, Site] = {}  # Each request has a site object of its own.
        self._progress = threading.Condition()
        self._sleepers: dict[int, Request] = {}  # By thread.
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._rung = False
        self._closing = False
        self._abandoned = False
        self._departed: int | None = None
        self._failure: Callable[[str], BaseException] | None = None  # Makes the error for a request.
        self._thread = threading.Thread(target=self._serve, name="ringreduce coordinator", daemon=True)
        self._thread.start()

    @property
    def open(self) -> bool:
        return not self._closing

    def submit(self, request: Request, name: str | None = None, wake: bool = True, depth: int = 1) -> None:
        """Without `wake`, the caller is about to wait for some request, and will run this one too.

        The user's code is at least `depth` calls away.
        """
        request.site = site = find_call_site(depth)
        if get_ident() not in submitters:
            submitters[get_ident()] = threading.get_native_id()
        if name is not None:
            request.name = name = name if type(name) is str else self._plain(name)
            if (earlier := self._in_flight.setdefault(name, site)) is not site:
                raise ValueError(
                    f"{request.label} on rank {self.group.job_rank}: that name is still in flight, from "
                    f"{describe_site(earlier)}. Call synchronize() on that handle first, or use another name."
                )
        if request.flight is not None:
            request.flight.depart()
        if (timeline := observer.current) is not None:
            timeline.submitted(request, self.group)
        self._unfinished[request] = None
        if self._failure is not None:
            return self._fail_unfinished()
        self.rounds.inbox.append(request)
        if wake and not self._rung:
            self._wake()

    def run(self, request: Request, name: str | None = None, depth: int = 1) -> None:
        """Submit and wait."""
        self.submit(request, name, False, depth + 1)
        try:
            self.wait(request)
        except KeyboardInterrupt:  # The caller has no handle by which to free the name.
            request.when_done(lambda: self.release_name(request))
            raise

    def wait(self, request: Request) -> None:
        """Return when the request is done, or raise its error. For a GPU's work, the stream waits."""
        if not request.done:
            self._await(request)
        elif self._unfinished and not self._rung:
            self._wake()
        self.release_name(request)
        if request.error is not None:
            raise request.error
        if request.flight is not None:
            request.flight.arrive()

    def is_driven_by_this_thread(self) -> bool:
        """True only in a signal handler that has interrupted a round."""
        return self._driver == get_ident()

    def release_name(self, request: Request) -> None:
        if request.name is not None and self._in_flight.get(request.name, False) is request.site:
            del self._in_flight[request.name]

    def release_finished_names(self) -> None:
        for name in set(self._in_flight).difference(request.name for request in self.unfinished()):
            self._in_flight.pop(name, None)

    def unfinished(self) -> list[Request]:
        """What this rank has asked for and not yet got, oldest first. Safe in any thread."""
        return list(self._unfinished)

    def blocked(self) -> dict[int, Request]:
        """The threads that are in wait(), and what holds each up. Safe in any thread."""
        waits = [(self._driver, self._driven), *self._sleepers.copy().items()]
        return {ident: request for ident, request in waits if ident and request and not request.done}

    def begin_closing(self, abandon: bool) -> None:
        """Leave the process set. Unless they are abandoned, requests get one round to match."""
        self._closing = True
        self._abandoned = abandon
        self._bell.put(None)

    def await_closed(self) -> None:
        self._thread.join(2 * _THREAD_PATIENCE if self._abandoned else None)

    def disown(self) -> None:
        """In a forked child, which shares the parent's memory segment but is not a rank."""
        self._unfinished.clear()
        self._progress = threading.Condition()
        self._failure = lambda label: RingreduceError(
            f"{label} was called in a process that rank {self.group.job_rank} forked, such as a "
            "DataLoader worker. Call collectives from the rank's own process."
        )

    def _plain(self, name: object) -> str:
        """A subclass, such as NumPy's, cannot be marshalled."""
        if not isinstance(name, str):
            raise TypeError(f"rank {self.group.job_rank}: name must be a str or None, not {name!r}.")
        return str.__str__(name)

    def _wake(self) -> None:
        if not self._rung:
            self._rung = True
            self._bell.put(None)

    def _await(self, request: Request) -> None:
        if (timeline := observer.current) is not None:
            timeline.wait_began(request)
        try:
            if self._driving.acquire(False):
                try:
                    self._driver, self._driven = get_ident(), request
                    while not request.done and self._advance(_CALLER_PATIENCE):
                        pass
                finally:
                    self._driver = self._driven = None
                    self._driving.release()
        finally:
            if self._unfinished:
                self._wake()
        if not request.done:
            self._sleep_until_done(request)
        if timeline is not None:
            timeline.wait_ended(request)

    def _sleep_until_done(self, request: Request) -> None:
        ident = get_ident()
        if self.is_driven_by_this_thread():
            raise RingreduceError(
                f"{request.label} on rank {self.group.job_rank} was called from a signal handler that "
                "interrupted another collective. Set a flag in the handler, and act on it in the main loop."
            )
        with self._progress:
            interrupted = self._sleepers.get(ident)  # A signal handler may wait inside a wait.
            self._sleepers[ident] = request
            count_waiting_callers(1)
            try:
                while not request.done:
                    self._progress.wait()
            finally:
                del self._sleepers[ident]
                if interrupted:
                    self._sleepers[ident] = interrupted
                count_waiting_callers(-1)

    def _finish(self, requests: Sequence[Request]) -> None:
        if (timeline := observer.current) is not None:
            timeline.finished(requests)
        for request in requests:
            self._unfinished.pop(request, None)
            request.done = True
            if request.callbacks:
                request.call_back()
        if self._sleepers:
            with self._progress:
                self._progress.notify_all()

    def _serve(self) -> None:
        mark_background_thread()
        if self.group.uses_network:
            ask_for_short_turns()
        fruitless = 0
        while self._failure is None:
            if not self._closing and not self.rounds.under_way:
                pause = _PAUSES[min(fruitless, len(_PAUSES) - 1)] if self._unfinished else None
                with contextlib.suppress(queue.Empty):
                    self._bell.get(timeout=pause)
                    self._rung = False
                    fruitless = 0
            with self._driving:
                spent = fruitless > 0 and not self.rounds.under_way and not self.rounds.inbox
                spent = spent or not self.group.connected
                if self._closing and (self._abandoned or spent or not self._unfinished):
                    self._shut_down()
                elif self._unfinished and (matched := self._advance(_THREAD_PATIENCE)) is not None:
                    fruitless = 0 if matched else fruitless + 1

    def _advance(self, patience: float) -> bool | None:
        if self._failure is not None:
            return None
        try:
            if self._connect and not self.group.connected:
                if self._driver is None:  # It may block, so it is left to the thread.
                    self._connect(patience)
                return None
            return self.rounds.advance(patience)
        except PeerLeft as left:
            self._peer_left(left.args[0])
        except BaseException as error:
            self._break(error)
            if not isinstance(error, Exception):
                raise
        return None

    def _shut_down(self) -> None:
        rank = self.group.job_rank
        self._fail(
            rank,
            lambda label: RingreduceError(
                f"{label} cannot complete, because rank {rank} has shut down. "
                "Call synchronize() on every handle before shutdown() or remove_process_set()."
            ),
        )

    def _peer_left(self, rank: int) -> None:
        self._departed = rank
        self._fail(
            rank,
            lambda label: PeerLeftError(
                f"{label} on rank {self.group.job_rank} cannot complete, because rank {rank} has exited, "
                "failed or called shutdown(). Every rank must make the same collective calls; one that "
                "runs out of data early can call join()."
            ),
        )

    def _break(self, cause: BaseException) -> None:
        def error(label: str) -> RingreduceError:
            broken = RingreduceError(
                f"{label} cannot complete, because a transfer on rank {self.group.job_rank} was cut short "
                f"by {cause!r}. The ranks are no longer in step, so the job has to be started again."
            )
            broken.__cause__ = cause
            return broken

        self.broken = True
        self._fail(self.group.job_rank, error)

    def _fail(self, culprit: int, make_error: Callable[[str], BaseException]) -> None:
        if self._failure is None:
            self._failure = make_error
            self._fail_unfinished()
            self.group.leave(culprit)
            self._bell.put(None)

    def _fail_unfinished(self) -> None:
        assert self._failure is not None
        requests = list(self._unfinished)
        if requests and self._departed is not None:
            self.stranded = self._departed, Pending(requests[-1].label, requests[-1].call_site)
        for request in requests:
            request.error = self._failure(request.label)
        self._finish(requests)
