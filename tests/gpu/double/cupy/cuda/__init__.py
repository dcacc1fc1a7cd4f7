import contextlib
import ctypes
import itertools
import math
import os
import threading
import time
import traceback
from collections import deque
from types import SimpleNamespace

import numpy as np

free_bytes = math.inf  # The largest allocation that succeeds.
streams = {}
_handles = itertools.chain([0], itertools.count(100))
_events = {}
_devices = {}  # Of each event.
_stamps = {}  # Of each event with timing: an empty list until its stream gets there.
_thread = threading.local()


class Stream:
    """It runs its work only when something waits for it. One with a priority also runs by itself."""

    def __init__(self, null=False, non_blocking=False, priority=None):
        self.ptr = next(_handles)
        streams[self.ptr] = self
        self.queued = self.finished = 0
        self._work = deque()
        self._running = False
        self._changed = threading.Condition()
        if priority:
            threading.Thread(target=self._run_by_itself, daemon=True).start()

    def queue(self, work):
        with self._changed:
            self._work.append(work)
            self.queued += 1
            self._changed.notify_all()

    def run_until(self, count):
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.finished >= count or not self._running)
                if self.finished >= count:
                    return
                self._running = True
            try:
                self._work.popleft()()
            except Exception:
                traceback.print_exc()
                os._exit(70)
            with self._changed:
                self._running = False
                self.finished += 1
                self._changed.notify_all()

    def synchronize(self):
        self.run_until(self.queued)

    def use(self):
        _thread.stream = self

    def _run_by_itself(self):
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._work and not self._running)
            time.sleep(0.002)
            self.synchronize()


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    return getattr(_thread, "stream", Stream.null)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.ptr = next(_handles)
        _events[self.ptr] = Stream.null, 0
        _devices[self.ptr] = runtime.getDevice()
        if not disable_timing:
            _stamps[self.ptr] = []

    @property
    def done(self):
        stream, count = _events[self.ptr]
        return stream.finished >= count

    def synchronize(self):
        Stream.run_until(*_events[self.ptr])


class Device(contextlib.nullcontext):
    def __init__(self, device):
        super().__init__()
        self.id = device

    def use(self):
        _set_device(self.id)


def reserve(size):
    if size > free_bytes:
        raise MemoryError(f"Out of memory allocating {size:,} bytes")


class PinnedMemory:
    def __init__(self, size):
        self._bytes = np.empty(size, "uint8")
        self.ptr = self._bytes.ctypes.data


class Memory(PinnedMemory):
    def __init__(self, size):
        reserve(size)
        super().__init__(size)


def _set_device(device):
    _thread.device = device


def _record(event, stream):
    assert hasattr(_thread, "device"), "this would make a context on device 0"
    assert _devices[event] == _thread.device, "the event belongs to another device"
    if event in _stamps:
        stamp = _stamps[event] = []
        if streams[stream].finished == streams[stream].queued:
            stamp.append(time.perf_counter())
        else:
            streams[stream].queue(lambda: stamp.append(time.perf_counter()))
    _events[event] = streams[stream], streams[stream].queued


def get_elapsed_time(start, end):
    assert _devices[start.ptr] == _devices[end.ptr] == _thread.device, "the events belong to another device"
    return 1000 * (_stamps[end.ptr][0] - _stamps[start.ptr][0])


def _wait(stream, event):
    recorded = _events[event]
    streams[stream].queue(lambda: Stream.run_until(*recorded))


def _copy(target, source, size, kind, stream):
    streams[stream].queue(lambda: ctypes.memmove(target, source, size))


driver = SimpleNamespace(ctxGetCurrent=lambda: int(hasattr(_thread, "device")))
runtime = SimpleNamespace(
    deviceGetPCIBusId=lambda device: os.environ.get("SHARED_BUS_ID", f"bus {os.getpid()}"),
    eventRecord=_record,
    getDevice=lambda: getattr(_thread, "device", 0),
    getDeviceCount=lambda: int(os.environ.get("DOUBLE_DEVICES", 1)),
    memcpyAsync=_copy,
    memcpyDefault=4,
    runtimeGetVersion=lambda: 13000,
    setDevice=_set_device,
    streamWaitEvent=_wait,
)
