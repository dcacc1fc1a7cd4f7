"""CUDA tensors among ranks that share one GPU. Each reads the others' slots where they lie."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ringreduce._native import Buffer, Reduction
from ringreduce.transports.cuda.gpu import DEVICE_STEP, Gpu
from ringreduce.transports.cuda.libraries import load_cupy
from ringreduce.transports.cuda.memory import MOST_LISTED_TERMS
from ringreduce.transports.cuda.turns import largest
from ringreduce.transports.protocol import EMPTY, Transport, share

MOST_RANKS = MOST_LISTED_TERMS


@functools.cache
def _own_event() -> Any:
    """It lasts as long as the process, like the slot: what a peer has opened must not be freed."""
    return load_cupy().cuda.Event(disable_timing=True, interprocess=True)


@functools.cache
def offer(gpu: Gpu) -> tuple[str, str]:
    """The handles of this process's slot and event, for all its process sets."""
    runtime = load_cupy().cuda.runtime
    slot = runtime.ipcGetMemHandle(gpu.outbound.runs()[0][0])
    return slot.hex(), runtime.ipcGetEventHandle(_own_event().ptr).hex()


@functools.cache
def _open(slot: str, event: str) -> tuple[int, int]:
    runtime = load_cupy().cuda.runtime
    return runtime.ipcOpenMemHandle(bytes.fromhex(slot)), runtime.ipcOpenEventHandle(bytes.fromhex(event))


class Peers:
    """In a communicator's place, so that the work has a deadline. There is no kernel to stop."""

    def _nothing(self) -> None:
        pass

    abort = destroy = check_async_error = _nothing


class Ipc:
    """The ranks take turns on the card, and a turn costs more than a copy.

    So a step has only two meetings, and in an allreduce every rank reduces everything, in rank order.
    """

    def __init__(
        self, gpu: Gpu, cpu: Transport, handles: Sequence[Sequence[str]], rank: int, most_bytes: int
    ) -> None:
        self.memory = gpu.memory
        self._cpu, self._rank, self._stream = cpu, rank, gpu.stream
        self._runtime = load_cupy().cuda.runtime
        opened = [_open(*each) for peer, each in enumerate(handles) if peer != rank]
        self._event, self._peers_events = _own_event().ptr, [event for _, event in opened]
        addresses = [address for address, _ in opened]
        addresses.insert(rank, gpu.outbound.runs()[0][0])
        self._slots = [Buffer.at(address, DEVICE_STEP) for address in addresses]
        self._offsets = [address - addresses[0] for address in addresses]
        self._step = min(most_bytes, DEVICE_STEP)
        self._share = share(self._step, len(handles))

    def allreduce(self, source: Buffer, target: Buffer, how: Reduction) -> None:
        for at in range(0, source.size, self._step):
            with self._showing([source.slice(at, self._step)]):
                self.memory.combine(target.slice(at, self._step), self._slots[0], how, self._offsets)

    def reducescatter(self, parts: Sequence[Buffer], target: Buffer, how: Reduction) -> None:
        first = self._stripe(0, self._rank, self._share)
        for at in range(0, max(part.size for part in parts), self._share):
            with self._showing([part.slice(at, self._share) for part in parts]):
                self.memory.combine(target.slice(at, self._share), first, how, self._offsets)

    def allgather(self, source: Buffer, parts: Sequence[Buffer]) -> None:
        for at in range(0, max(part.size for part in parts), self._step):
            with self._showing([source.slice(at, self._step)]):
                self._collect([part.slice(at, self._step) for part in parts], 0)

    def broadcast(self, data: Buffer, root: int) -> None:
        parts = [data if rank == root else EMPTY for rank in range(len(self._slots))]
        self.allgather(parts[self._rank], parts)

    def alltoall(self, outgoing: Sequence[Buffer], incoming: Sequence[Buffer]) -> None:
        (longest,) = largest(self._cpu, [max(part.size for part in outgoing)])
        for at in range(0, longest, self._share):
            with self._showing([part.slice(at, self._share) for part in outgoing]):
                self._collect([part.slice(at, self._share) for part in incoming], self._rank)

    def _stripe(self, owner: int, index: int, size: int) -> Buffer:
        return self._slots[owner].slice(index * self._share, size)

    def _collect(self, pieces: Sequence[Buffer], index: int) -> None:
        """One from each rank's slot."""
        stripes = [self._stripe(owner, index, piece.size) for owner, piece in enumerate(pieces)]
        self.memory.copy(Buffer.join(pieces), Buffer.join(stripes))

    @contextmanager
    def _showing(self, pieces: Sequence[Buffer]) -> Iterator[None]:
        """The body may read every rank's pieces. After it, the slot is free for any process set."""
        stripes = [self._stripe(self._rank, index, piece.size) for index, piece in enumerate(pieces)]
        self.memory.copy(Buffer.join(stripes), Buffer.join(pieces))
        self._meet()
        yield
        self._meet()

    def _meet(self) -> None:
        """Our stream waits for what every rank has queued. The hosts wait only for each other.

        A wait refers to an event's latest record, so it must come after this one and before the next.
        """
        self._runtime.eventRecord(self._event, self._stream)
        largest(self._cpu, [0])
        for event in self._peers_events:
            self._runtime.streamWaitEvent(self._stream, event)
        largest(self._cpu, [0])
