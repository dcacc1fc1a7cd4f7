"""The file of a trace: a JSON array that is whole again after every write."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import logging
import os
import stat

from ringreduce.errors import RingreduceError
from ringreduce.version import __version__

_END = b"]\n"
_log = logging.getLogger(__name__)


class InUse(RingreduceError):
    """Another process is writing that trace."""


class TraceFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self.failed = False
        try:
            # Opening a pipe that has no reader would otherwise wait for one.
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666)
        except OSError as error:
            raise RingreduceError(
                f"rank 0 cannot write the timeline to {path!r}: {error.strerror}. "
                "Name a file in a folder that exists on rank 0's host, and that you may write to."
            ) from error
        os.set_blocking(self._descriptor, True)
        self._regular = stat.S_ISREG(os.fstat(self._descriptor).st_mode)
        self._length = 0  # Without the end.
        if self._regular:
            self._claim()
        header = {"name": "ringreduce_version", "ph": "M", "pid": 1, "args": {"version": __version__}}
        self.write(f"[{json.dumps(header)}\n".encode())

    def write(self, events: bytes | bytearray) -> None:
        """The job matters more than its trace, so an error is only logged."""
        if self.failed:
            return
        try:
            self._put(events)
            self._length += len(events)
        except OSError as error:
            self.failed = True
            _log.error(
                f"The timeline ends here, because {self.path!r} cannot be written: {error.strerror}. The job "
                "goes on. Make room, or record fewer steps with start_timeline() and stop_timeline()."
            )
            if self._regular and self._length:
                with contextlib.suppress(OSError):
                    os.ftruncate(self._descriptor, self._length)
                    self._put(b"")

    def close(self) -> None:
        if not self._regular:
            self.write(_END)
        os.close(self._descriptor)

    def _claim(self) -> None:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):  # Otherwise the file system has no locks.
                os.close(self._descriptor)
                raise InUse(
                    f"rank 0 cannot write the timeline to {self.path!r}, because another process is writing "
                    "one there. Name another file."
                ) from None
        os.ftruncate(self._descriptor, 0)

    def _put(self, events: bytes | bytearray) -> None:
        if self._regular:
            os.lseek(self._descriptor, self._length, os.SEEK_SET)
        rest = memoryview(events + _END if self._regular else events)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]
