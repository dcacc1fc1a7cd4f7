"""Follows launched work until the GPU has finished it. NCCL has no timeout of its own."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from ringreduce.errors import RingreduceError
from ringreduce.settings import Settings

if TYPE_CHECKING:
    from ringreduce.transports.cuda.flight import Flight
    from ringreduce.transports.cuda.gpu import Mark

log = logging.getLogger(__name__)

# Every rank has asked for the operation by then, but each GPU must first finish what was queued before it.
DEADLINE_SECONDS = Settings.stall_shutdown_time_seconds
_POLL_SECONDS = 0.1
_CALL_SECONDS = 1.0  # A call into NCCL only queues work, so one that takes longer after a failure is stuck.


def set_deadline(seconds: float) -> None:
    """Work that stalls on the GPU gets as long as a rank that does not come."""
    global DEADLINE_SECONDS
    DEADLINE_SECONDS = seconds


class Launch:
    """One batch of requests on our stream."""

    def __init__(self, subject: str, kept: dict[Flight, Any]) -> None:
        self.subject = subject
        self.kept = kept  # Holds the tensors, so that no allocator hands their memory out.
        self.end: Mark | None = None  # None while it is being queued.
        self.promised = False  # Some caller's stream will use the results as soon as the work ends.


class Watch:
    def __init__(self, on_device: Callable[[], AbstractContextManager[None]]) -> None:
        self.launches: deque[Launch] = deque()  # In the stream's order.
        self._communicators: list[Any] = []
        self._failure: str | None = None
        self._since = 0.0  # When the oldest launch became the oldest.
        self._changed = threading.Condition()
        self._in_call = threading.Lock()
        self._on_device = on_device
        threading.Thread(target=self._serve, name="ringreduce GPU", daemon=True).start()

    def check(self) -> None:
        if self._failure is not None:
            raise RingreduceError(self._failure)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Around each use of a communicator: an abort frees it, even under a call that is inside."""
        with self._in_call:
            self.check()
            yield

    def add(self, launch: Launch) -> None:
        with self._changed:
            self.check()
            self._forget_finished()
            if not self.launches:
                self._since = time.monotonic()
            self.launches.append(launch)
            self._changed.notify()

    def promise(self, launch: Launch) -> None:
        with self._changed:
            self.check()
            launch.promised = True

    def guard(self, communicator: Any) -> None:
        with self._changed:
            self._communicators.append(communicator)

    def release(self, communicator: Any) -> bool:
        """False if it has been aborted, which may still be under way."""
        with self._changed:
            self._communicators.remove(communicator)
            return self._failure is None

    def abort(self, cause: str) -> None:
        """Stop NCCL's kernels, for good. What they leave in the results must never be used."""
        with self._changed:
            if self._failure is not None or not self._communicators:
                return
            subject = self.launches[0].subject if self.launches else "NCCL"
            self._failure = (
                f"{subject} cannot complete: {cause}. The job has to be started again. NCCL_DEBUG=INFO shows "
                "what NCCL does, and RINGREDUCE_GPU_TRANSPORT=staged does without it."
            )
            if any(launch.promised for launch in self.launches):
                self._exit("before it uses the unfinished result")
            if not self._in_call.acquire(timeout=_CALL_SECONDS):
                self._exit("because a call is stuck inside NCCL, where it cannot be aborted safely")
            self._in_call.release()  # Later calls see the failure.
            # Side by side: each abort waits for the device, and so for the other communicators' kernels.
            for communicator in self._communicators:
                threading.Thread(
                    target=self._stop, args=(communicator,), name="ringreduce NCCL", daemon=True
                ).start()

    def _exit(self, reason: str) -> NoReturn:
        log.critical("%s This rank ends now, %s.", self._failure, reason)
        os._exit(1)

    def _stop(self, communicator: Any) -> None:
        with self._on_device():  # A new thread is on device 0, which may be another rank's.
            communicator.abort()

    def _serve(self) -> None:
        with self._on_device():
            while self._failure is None:
                with self._changed:
                    self._changed.wait_for(lambda: self.launches)
                    try:
                        self._inspect()
                    except Exception as error:
                        self.abort(f"the GPU or a peer has failed ({error})")
                time.sleep(_POLL_SECONDS)

    def _inspect(self) -> None:
        self._forget_finished()
        if self.launches:
            for communicator in self._communicators if self._failure is None else ():
                communicator.check_async_error()
            if time.monotonic() - self._since > DEADLINE_SECONDS:
                flag = "--stall-check-shutdown-time-seconds"
                self.abort(f"the GPU has not finished it in {DEADLINE_SECONDS:g} s ({flag})")

    def _forget_finished(self) -> None:
        while self.launches and (end := self.launches[0].end) and end.event.done:
            self.launches.popleft().kept.clear()
            self._since = time.monotonic()
