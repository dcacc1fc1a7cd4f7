"""A request's way from the caller's stream to ours, and back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from ringreduce.transports.cuda.gpu import ANY_DEVICE, Gpu, Mark
from ringreduce.transports.cuda.watch import Launch

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2  # CUDA's fixed handles.


class Stream(Protocol):
    """The stream that was a framework's current one when this was made."""

    device: int
    handle: int

    def latest(self) -> Stream:
        """This thread's current stream on the same device."""

    def entered(self) -> AbstractContextManager[object]:
        """Make it current, in any thread."""

    def diverted(self, handle: int) -> AbstractContextManager[object]:
        """Make the framework work on our stream, which CuPy already does."""


class Flight:
    """Without streams it stands for a rank that has joined, which may have named its device."""

    def __init__(self, streams: Sequence[Stream], device: int = ANY_DEVICE) -> None:
        self._streams = streams  # One for each device that has tensors.
        self._device = device
        self.stands_in = not streams
        self._ready: Mark | None = None
        self._problem: Exception | None = None
        self.launch: Launch | None = None

    def depart(self) -> None:
        """In the caller's thread, once all that makes the inputs is queued."""
        try:
            for stream in self._streams:
                gpu = Gpu.claim(stream.device)
                with gpu.current():
                    self._ready = gpu.mark(stream.handle)
        except Exception as error:  # The other ranks must hear of it too.
            self._problem = error

    def gpu(self) -> Gpu:
        if self._problem is not None:
            raise self._problem
        return Gpu.claim(self._device)

    def begin(self, launch: Launch) -> None:
        self.launch = launch
        if self._ready is not None:
            gpu = self.gpu()
            gpu.hold(gpu.stream, self._ready)

    @contextmanager
    def allocating(self) -> Iterator[None]:
        """A late result belongs to the caller's stream, where its memory may still be in use."""
        gpu, (stream,) = self.gpu(), self._streams
        with stream.entered():
            yield
        # Another thread's default stream has no handle here, but the legacy stream waits for it.
        handle = _LEGACY_STREAM if stream.handle == _PER_THREAD_STREAM else stream.handle
        gpu.hold(gpu.stream, gpu.mark(handle))

    def diverted(self) -> AbstractContextManager[object]:
        return self._streams[0].diverted(self.gpu().stream)

    def arrive(self) -> None:
        """Make the results safe to use on this thread's current stream."""
        launch = self.launch
        if launch is None or launch.end is None or not self._streams:
            return
        gpu, (origin,) = self.gpu(), self._streams
        gpu.watch.promise(launch)
        with gpu.current():
            handle = origin.latest().handle
            gpu.hold(handle, launch.end)
        if handle == origin.handle != _PER_THREAD_STREAM:
            launch.kept.pop(self, None)  # Whatever gets the memory next on that stream comes after us.


def arrive_all() -> None:
    for launch in list(Gpu.own.watch.launches) if Gpu.own else ():
        for flight in list(launch.kept):
            flight.arrive()
