"""Merges one message from every rank: through shared memory inside a host, over MPI between hosts."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING

from ringreduce._native import PeerLeft
from ringreduce.transports.shared_memory import SharedMemory
from ringreduce.transports.wire import CONSENSUS_TAG, Wire

if TYPE_CHECKING:
    from mpi4py.MPI import Request

# It must not matter in which order messages are merged, nor how often each one is.
Merge = Callable[[Sequence[bytes]], bytes]

_HEADER = struct.Struct("<q")  # The message's length, or -1 - r if rank r has left.
_FIRST_BYTES = 2048  # Within the usual eager limits. The rest of a longer message follows.


class Consensus:
    def __init__(self, local: SharedMemory, between_hosts: Dissemination | None, several_hosts: bool) -> None:
        self._local = local
        self._between_hosts = between_hosts  # Only each host's leader takes part in it.
        self._relayed = several_hosts and local.size > 1
        self.patience = 0.0

    def reach(self, message: bytes, merge: Merge) -> Generator[bytes | None, None, None]:
        """Yield None each time `patience` seconds pass, and at last the merged message.

        Any thread may take the next step. Raises PeerLeft if a rank will never come.
        """
        local = self._local
        if local.size > 1:
            local.post(message)
            while not (messages := local.collect(self.patience)):
                yield None
            if len(messages) > 1:
                message = merge(messages)
        if self._between_hosts:
            message = yield from self._between_hosts.reach(message, merge, self)
        if self._relayed:
            local.post(message if self._between_hosts else b"")
            while not (messages := local.collect(self.patience)):
                yield None
            message = messages[0]
        yield message

    def rehearse(self) -> None:
        """MPI connects on first use, and a farewell must be able to leave at once."""
        self.patience = math.inf
        next(self.reach(b"", min))

    def leave(self, culprit: int) -> None:
        """Take no further part. Does not wait: the others find out when they next need this rank."""
        self._local.leave(culprit)
        if self._between_hosts:
            self._between_hosts.leave(culprit)


class Dissemination:
    """After hop k a leader has heard from the 2^k leaders before it."""

    def __init__(self, wire: Wire, leaders: Sequence[int], me: int) -> None:
        self._wire = wire
        distances = [1 << hop for hop in range((len(leaders) - 1).bit_length())]
        self._hops = [(leaders[(me + each) % len(leaders)], leaders[me - each]) for each in distances]
        self._hops_begun = 0
        # MPI may still use these while it finalises, after Python has freed its own memory.
        self._inboxes = [memoryview(wire.allocate_forever(_FIRST_BYTES)) for _ in distances]
        self._farewell = memoryview(wire.allocate_forever(_HEADER.size))

    def reach(self, message: bytes, merge: Merge, consensus: Consensus) -> Generator[None, None, bytes]:
        comm = self._wire.comm
        sends: list[Request] = []
        for (to, origin), inbox in zip(self._hops, self._inboxes, strict=True):
            self._hops_begun += 1
            arrival = [comm.Irecv(inbox, origin, CONSENSUS_TAG)]
            framed = _HEADER.pack(len(message)) + message
            sends.append(comm.Isend(framed[:_FIRST_BYTES], to, CONSENSUS_TAG))
            if len(framed) > _FIRST_BYTES:
                sends.append(comm.Isend(framed[_FIRST_BYTES:], to, CONSENSUS_TAG))
            waited = 0.0
            while not self._wire.wait_some(arrival, consensus.patience, waited):
                waited += consensus.patience
                yield None
            theirs = self._read(inbox, origin)
            if theirs != message:
                message = merge((message, theirs))
        self._hops_begun = 0
        self._wire.wait(sends)
        return message

    def _read(self, inbox: memoryview, origin: int) -> bytes:
        (length,) = _HEADER.unpack_from(inbox)
        if length < 0:
            raise PeerLeft(-1 - length)
        message = bytes(inbox[_HEADER.size : _HEADER.size + length])
        if len(message) < length:
            rest = bytearray(length - len(message))
            self._wire.wait([self._wire.comm.Irecv(rest, origin, CONSENSUS_TAG)])
            message += rest
        return message

    def leave(self, culprit: int) -> None:
        """Finish this round, or the next, with farewells. It is the last for every leader."""
        _HEADER.pack_into(self._farewell, 0, -1 - culprit)
        for (to, origin), inbox in list(zip(self._hops, self._inboxes, strict=True))[self._hops_begun :]:
            self._wire.comm.Irecv(inbox, origin, CONSENSUS_TAG)
            self._wire.comm.Isend(self._farewell, to, CONSENSUS_TAG)
