"""Brings every rank's events to rank 0 over MPI, in threads that no collective ever waits for.

A rank asks before it sends, and rank 0 answers with its clock. So the clocks stay aligned, nothing piles up
on rank 0, and no large message is left in the air when rank 0 does not record.
"""

from __future__ import annotations

import enum
import itertools
import logging
import math
import struct
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ringreduce.errors import name_ranks
from ringreduce.timeline.encoder import Encoder
from ringreduce.timeline.recorder import Recorder
from ringreduce.timeline.trace_file import TraceFile
from ringreduce.transports.wire import Wire

if TYPE_CHECKING:
    from mpi4py.MPI import Request

_TICK = 0.25  # Seconds between shipments.
# Each time a thread of ours wakes, it takes the GIL and perhaps a core from the training step.
_IDLE_NAP = 0.125
_NAP = 0.02  # While more is known to be coming.
_LARGE_PIECE = 50_000  # Bytes. Its sender probably has another one ready.
_READINGS = 12  # Of rank 0's clock, in a row.
_MOST_RECEIVED_AT_ONCE = 16

_QUESTION = struct.Struct("<qqq")  # The rank, the tag of the answer and of the piece, and the piece's bytes.
_ANSWER = struct.Struct("<qq")  # Rank 0's clock, and a Reply.
_QUESTION_TAG = 0
_TIME, _GOODBYE = -1, -2  # In place of a size.

_tags = itertools.cycle(range(1, 32768))  # So that an answer that comes too late is not taken for the next.
_orphans: list[object] = []  # Requests that were given up hold buffers that MPI may still use.
_log = logging.getLogger(__name__)


class Reply(enum.IntEnum):
    GO_ON = 0
    CLOSING = 1  # Send what you have, and stop.
    LATER = 2  # You have left this trace, so your next one is for the next file.


class _GivenUp(Exception):
    pass


class Shipper:
    """One rank's part in one recording."""

    def __init__(self, recorder: Recorder, encoder: Encoder) -> None:
        self._recorder, self._encoder = recorder, encoder
        self._stopping = threading.Event()
        self._grace_ends = math.inf
        self._given_up = False
        self._sent: list[Request] = []
        self._thread = threading.Thread(target=self._serve, name="ringreduce timeline", daemon=True)

    def start(self) -> None:
        self._recorder.attach()
        self._thread.start()

    def stop(self, patience: float) -> None:
        self._recorder.detach()
        self._grace_ends = time.monotonic() + patience / 5
        self._stopping.set()
        try:
            self._thread.join(patience)
            if self._thread.is_alive():
                _log.warning(f"The timeline is incomplete: after {patience:g} s, {self._obstacle()}")
        finally:
            self._given_up = True
            self._thread.join(2 * _IDLE_NAP)  # It must be out of MPI before that is finalised.

    def _run(self) -> None:
        raise NotImplementedError

    def _obstacle(self) -> str:
        raise NotImplementedError

    def _serve(self) -> None:
        try:
            self._run()
        except _GivenUp:
            pass
        except Exception:
            _log.exception("This rank's timeline ends here. The job goes on.")
        finally:
            self._recorder.detach()
            _orphans.extend(filter(None, self._sent))
            if dropped := self._recorder.dropped:
                _log.warning(
                    f"The timeline lacks {dropped} events of this rank, which came faster than rank 0 wrote "
                    "them. Write to a faster disk, or record fewer steps."
                )

    def _pieces(self, final: bool) -> Iterator[bytes]:
        return self._encoder.pieces(self._recorder.take(final), self._recorder.dropped)

    def _check(self) -> None:
        if self._given_up:
            raise _GivenUp


class Sender(Shipper):
    """On every rank but 0."""

    def __init__(self, recorder: Recorder, encoder: Encoder, wire: Wire) -> None:
        super().__init__(recorder, encoder)
        self._wire, self._comm = wire, wire.comm
        self._closing = False

    def _run(self) -> None:
        aligned = -math.inf
        while True:
            # Rank 0 answers everyone, so a larger job asks less often.
            if time.monotonic() - aligned > max(5, self._comm.size / 4):
                for _ in range(_READINGS):
                    self._ask(_TIME)
                aligned = time.monotonic()
            final = self._closing or self._stopping.wait(_TICK)
            if final:
                self._recorder.detach()
            asked = False
            for piece in self._pieces(final):
                self._wait(self._comm.Isend(piece, 0, self._ask(len(piece))))
                asked = True
            if final:
                self._wait(self._question(0, _GOODBYE))
                return
            if not asked:
                self._ask(0)

    def _obstacle(self) -> str:
        return "rank 0 has not taken this rank's events. It must record too, and its disk must keep up."

    def _question(self, tag: int, size: int) -> Request:
        return self._comm.Isend(_QUESTION.pack(self._comm.rank, tag, size), 0, _QUESTION_TAG)

    def _ask(self, size: int) -> int:
        """The tag under which rank 0 expects that many bytes."""
        while True:
            self._check()
            tag, answer = next(_tags), bytearray(_ANSWER.size)
            receiving, asked = self._comm.Irecv(answer, 0, tag), time.monotonic_ns()
            self._wait(receiving, self._question(tag, size), prompt=size == _TIME or size > _LARGE_PIECE)
            clock, reply = _ANSWER.unpack(answer)
            self._encoder.offset.add(asked, clock, time.monotonic_ns())
            if reply != Reply.LATER:
                self._closing = reply == Reply.CLOSING
                return tag
            time.sleep(_NAP)

    def _wait(self, *requests: Request, prompt: bool = True) -> None:
        """Unless an answer is wanted promptly, MPI is polled seldom from the start."""
        self._sent, waited = list(requests), 0.0 if prompt or self._stopping.is_set() else _IDLE_NAP
        while any(requests):
            self._check()
            if not self._wire.wait_some(filter(None, requests), _IDLE_NAP, waited):
                waited += _IDLE_NAP


class Collector(Shipper):
    """On rank 0, where it also writes that rank's own events."""

    def __init__(self, recorder: Recorder, encoder: Encoder, wire: Wire | None, file: TraceFile) -> None:
        super().__init__(recorder, encoder)
        self._wire, self._file = wire, file
        self._peers = wire.comm.size - 1 if wire else 0
        self._heard: set[int] = set()
        self._left: set[int] = set()
        self._question = bytearray(_QUESTION.size)
        self._listening: Request | None = None
        self._arriving: list[tuple[Request, bytearray]] = []
        self._writing = False
        self._busy_until = 0.0

    def _run(self) -> None:
        try:
            self._collect()
        finally:
            self._file.close()
            _orphans.extend(self._arriving)
            if self._listening and Wire.usable():
                self._listening.Cancel()
                self._listening.Test()
                self._sent.append(self._listening)

    def _collect(self) -> None:
        due, ended = time.monotonic() + _TICK, False
        while not (ended and self._everyone_has_left()):
            self._check()
            if not ended and (self._stopping.is_set() or time.monotonic() > due):
                ended = self._stopping.is_set() or self._file.failed
                for piece in self._pieces(final=ended):
                    self._write(piece)
                if self._file.failed:
                    self._recorder.detach()
                    self._grace_ends = 0
                due = time.monotonic() + _TICK
            if self._wire is None:
                self._stopping.wait(_TICK)
            elif not self._serve_peers(self._wire) and not self._stopping.is_set():
                now = time.monotonic()
                self._stopping.wait(_NAP if ended or now < self._busy_until else min(_IDLE_NAP, due - now))

    def _everyone_has_left(self) -> bool:
        """A rank from which nothing has come by the end of the grace does not record."""
        expected = len(self._heard) if time.monotonic() > self._grace_ends else self._peers
        return len(self._left) == expected and not self._arriving

    def _obstacle(self) -> str:
        if self._writing or self._heard == self._left:
            return f"{self._file.path!r} is still being written. Put it on a faster disk."
        return f"the last events of {name_ranks(self._heard - self._left)} have not come."

    def _write(self, piece: bytes | bytearray) -> None:
        self._writing = True
        self._file.write(piece)
        self._writing = False
        self._check()

    def _serve_peers(self, wire: Wire) -> bool:
        """Whether there was anything to do."""
        from mpi4py.MPI import ANY_SOURCE

        if self._listening is None and len(self._arriving) < _MOST_RECEIVED_AT_ONCE:
            self._listening = wire.comm.Irecv(self._question, ANY_SOURCE, _QUESTION_TAG)
        requests = [request for request, _ in self._arriving] + ([self._listening] if self._listening else [])
        # The next reading of the clock follows at once, and is the better the sooner it is answered.
        hurry = self._arriving or self._stopping.is_set() or _QUESTION.unpack(self._question)[2] == _TIME
        if not wire.wait_some(requests, _NAP if hurry else 1e-4, 0 if hurry else _NAP):
            return bool(self._arriving)
        if self._listening is not None and not self._listening:
            self._listening = None
            self._answer(wire, *_QUESTION.unpack(self._question))
        arrived = [piece for request, piece in self._arriving if not request]
        self._arriving = [each for each in self._arriving if each[0]]
        for piece in arrived:
            self._write(piece)
        return True

    def _answer(self, wire: Wire, rank: int, tag: int, size: int) -> None:
        if size == _GOODBYE:
            self._left |= self._heard & {rank}
            return
        self._heard.add(rank)
        reply = Reply.CLOSING if time.monotonic() > self._grace_ends else Reply.GO_ON
        if rank in self._left:
            reply = Reply.LATER
        elif size > 0:
            if size > _LARGE_PIECE:
                self._busy_until = time.monotonic() + _IDLE_NAP
            piece = bytearray(size)
            self._arriving.append((wire.comm.Irecv(piece, rank, tag), piece))
        self._sent.append(wire.comm.Isend(_ANSWER.pack(time.monotonic_ns(), reply), rank, tag))
        self._sent = [request for request in self._sent if not request.Test()]
