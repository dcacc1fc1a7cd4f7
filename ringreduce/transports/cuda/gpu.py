"""This rank's GPU: our stream on it, and the buffers that all process sets take turns with."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

from ringreduce._native import Buffer
from ringreduce.errors import RingreduceError
from ringreduce.transports.cuda.libraries import has_context, load_cupy
from ringreduce.transports.cuda.memory import DeviceMemory
from ringreduce.transports.cuda.watch import Watch

ANY_DEVICE = -1
# Larger steps suit NCCL's bandwidth; smaller ones let copies overlap with the CPU's work sooner.
DEVICE_STEP = 64 << 20
PINNED_STEP = 4 << 20
RELAY_BYTES = 32 << 20
_HIGHEST_PRIORITY = -100  # CUDA clamps it to the device's range.


class Mark:
    """A point in a stream. Its event is used again, because destroying one needs the thread's device set."""

    def __init__(self, event: Any, spare: list[Any]) -> None:
        self.event, self._spare = event, spare

    def __del__(self) -> None:
        self._spare.append(self.event)


class Gpu:
    """There is one for the life of the process. Use it only inside `current()`."""

    own: ClassVar[Gpu | None] = None
    # The timeline, while it records. It gets the ends of work on our stream, or of another stream's wait.
    listener: ClassVar[Callable[[Mark, Mark, bool], None] | None] = None
    _choosing = threading.Lock()

    @classmethod
    def claim(cls, device: int) -> Gpu:
        """The first tensor decides which GPU is this rank's."""
        with cls._choosing:
            if cls.own is None:
                cupy = load_cupy()
                visible = cupy.cuda.runtime.getDeviceCount()  # It also starts the driver.
                if device == ANY_DEVICE and visible != 1:
                    raise RingreduceError("it joined before it had used a GPU. Call join(device=INDEX).")
                cls.own = cls(cupy, max(device, 0))
        if device not in (ANY_DEVICE, cls.own.device):
            raise RingreduceError(
                f"a tensor is on cuda:{device}, but this rank's GPU is cuda:{cls.own.device}, where its "
                "first was. Move the tensor there, or start one rank for each GPU."
            )
        return cls.own

    def __init__(self, cupy: Any, device: int) -> None:
        self.device = device
        self._cupy, self._runtime = cupy, cupy.cuda.runtime
        self._spare_events: dict[bool, list[Any]] = {False: [], True: []}
        self._allocations: list[Any] = []
        with self.current():
            self.bus_id: str = self._runtime.deviceGetPCIBusId(device)
            self._stream = cupy.cuda.Stream(non_blocking=True, priority=_HIGHEST_PRIORITY)
            self.stream: int = self._stream.ptr
            self.memory = DeviceMemory(cupy, self.stream)
        self.watch = Watch(self.current)

    @contextmanager
    def current(self) -> Iterator[None]:
        """A thread without a context has no device to go back to: selecting 0 would make a context there."""
        runtime = self._runtime
        before = runtime.getDevice() if has_context(self._cupy) else None
        if before != self.device:
            runtime.setDevice(self.device)
        try:
            yield
        finally:
            if before not in (None, self.device):
                runtime.setDevice(before)

    @contextmanager
    def on_our_stream(self) -> Iterator[None]:
        with self.current(), using(self._cupy, self._stream):
            yield

    def mark(self, stream: int, timed: bool = False) -> Mark:
        spare = self._spare_events[timed]
        try:
            event = spare.pop()
        except IndexError:
            event = self._cupy.cuda.Event(block=True, disable_timing=not timed)
        self._runtime.eventRecord(event.ptr, stream)
        return Mark(event, spare)

    @contextmanager
    def timing(self, stream: int) -> Iterator[None]:
        """Tell the listener, if there is one, about what the body queues on the stream."""
        listener = Gpu.listener
        start = listener and self.mark(stream, timed=True)
        yield
        if listener and start:
            listener(start, self.mark(stream, timed=True), stream == self.stream)

    def hold(self, stream: int, until: Mark) -> None:
        """The stream waits, and the host does not."""
        if Gpu.listener is None or stream == self.stream:
            self._runtime.streamWaitEvent(stream, until.event.ptr)
            return
        with self.timing(stream):
            self._runtime.streamWaitEvent(stream, until.event.ptr)

    def wait(self, mark: Mark) -> None:
        """The host waits."""
        mark.event.synchronize()
        self.watch.check()

    @cached_property
    def outbound(self) -> Buffer:
        return self._keep(self._cupy.cuda.Memory, DEVICE_STEP)

    @cached_property
    def inbound(self) -> Buffer:
        return self._keep(self._cupy.cuda.Memory, DEVICE_STEP)

    @cached_property
    def relay(self) -> Buffer:
        """Holds partial results between the stages of the hierarchical route."""
        return self._keep(self._cupy.cuda.Memory, RELAY_BYTES)

    @cached_property
    def pinned(self) -> list[Buffer]:
        return self._keep(self._cupy.cuda.PinnedMemory, 4 * PINNED_STEP).split(4, PINNED_STEP)

    def reserve(self, size: int) -> None:
        """Leave so many bytes in CuPy's pool, where the temporary arrays of our stream will find them."""
        with self.on_our_stream():
            self._cupy.empty(size, "uint8")

    def _keep(self, kind: Callable[[int], Any], size: int) -> Buffer:
        self._allocations.append(kind(size))
        return Buffer.at(self._allocations[-1].ptr, size)


@contextmanager
def using(cupy: Any, stream: Any) -> Iterator[None]:
    """Unlike `with stream`, this also goes back to a stream that was chosen with use()."""
    before = cupy.cuda.get_current_stream()
    stream.use()
    try:
        yield
    finally:
        before.use()
