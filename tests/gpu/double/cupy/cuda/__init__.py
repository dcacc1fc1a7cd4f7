import contextlib
import ctypes
import itertools
import os
import threading
import time
import traceback
from collections import deque
from types import SimpleNamespace

from cupy.cuda import interprocess as _interprocess
from cupy.cuda import memory
from cupy.cuda.memory import Memory, PinnedMemory  # noqa: F401

streams = {}
_handles = itertools.chain([0], itertools.count(100))
_events = {}
_devices = {}  # Of each event.
_stamps = {}  # Of each event with timing: an empty list until its stream gets there.
_shared = {}  # Of each interprocess event.
_thread = threading.local()


class Stream:
    """It runs its work only when something waits for it. One with a priority also runs by itself."""

    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.device_id = -1 if null else getattr(_thread, "device", 0)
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
        if self.device_id not in (-1, runtime.getDevice()):
            raise RuntimeError("The device that the stream is created on does not match the current device")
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
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        if interprocess and not disable_timing:
            raise ValueError("Timing must be disabled for interprocess events")
        self.ptr = next(_handles)
        if interprocess:
            _shared[self.ptr] = _interprocess.Counters()
        _events[self.ptr] = Stream.null, 0
        _devices[self.ptr] = runtime.getDevice()
        if not disable_timing:
            _stamps[self.ptr] = []

    @property
    def done(self):
        return runtime.eventQuery(self.ptr) == 0

    def synchronize(self):
        Stream.run_until(*_events[self.ptr])


class Device(contextlib.nullcontext):
    def __init__(self, device):
        super().__init__()
        self.id = device

    def use(self):
        _set_device(self.id)


def _set_device(device):
    _thread.device = device


def _query(event):
    stream, count = _events[event]
    return 0 if stream.finished >= count else 600


def _record(event, stream):
    assert hasattr(_thread, "device"), "this would make a context on device 0"
    assert _devices[event] == _thread.device, "the event belongs to another device"
    if event in _shared:
        streams[stream].queue(_shared[event].record())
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


def _open_event(handle):
    event = next(_handles)
    _shared[event] = _interprocess.Counters(handle)
    return event


def _wait(stream, event, flags=0):
    assert hasattr(_thread, "device"), "this would make a context on device 0"
    if event in _shared:
        return streams[stream].queue(_shared[event].wait())
    recorded = _events[event]
    streams[stream].queue(lambda: Stream.run_until(*recorded))


def _copy(target, source, size, kind, stream):
    memory.check(target, size)
    memory.check(source, size)
    assert abs(target - source) >= size, "the ranges overlap"
    streams[stream].queue(lambda: ctypes.memmove(target, source, size))


def _fill(target, value, size, stream):
    memory.check(target, size)
    streams[stream].queue(lambda: ctypes.memset(target, value, size))


driver = SimpleNamespace(ctxGetCurrent=lambda: int(hasattr(_thread, "device")))
runtime = SimpleNamespace(
    deviceGetPCIBusId=lambda device: os.environ.get("SHARED_BUS_ID", f"bus {os.getpid()}"),
    eventQuery=_query,
    eventRecord=_record,
    getDevice=lambda: getattr(_thread, "device", 0),
    getDeviceCount=lambda: int(os.environ.get("DOUBLE_DEVICES", 1)),
    ipcGetEventHandle=lambda event: _shared[event].region.handle,
    ipcGetMemHandle=memory.export,
    ipcOpenEventHandle=_open_event,
    ipcOpenMemHandle=memory.open_exported,
    memcpyAsync=_copy,
    memcpyDefault=4,
    memsetAsync=_fill,
    runtimeGetVersion=lambda: 13000,
    setDevice=_set_device,
    streamWaitEvent=_wait,
)
