"""Carrying a process's output from its host to ringrun."""

from __future__ import annotations

import asyncio
import os
import pty
import struct
import termios
import tty
from collections.abc import Awaitable, Callable, Sequence
from fcntl import ioctl

_CHUNK = 1 << 16
_MOST_BUFFERED = 1 << 20  # The largest pipe that Linux gives an ordinary user.


async def readable(descriptor: int) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(descriptor)


class Output:
    """A pipe for a child to write to, or a terminal of `window` = (columns, rows) if ringrun has one."""

    def __init__(
        self,
        deliver: Callable[[str], None],
        room: Callable[[], Awaitable[None]],
        window: Sequence[int] | None = None,
    ) -> None:
        self._deliver = deliver
        self._source, self.sink = pty.openpty() if window else os.pipe()
        if window:
            tty.setraw(self.sink)
            ioctl(self.sink, termios.TIOCSWINSZ, struct.pack("4H", window[1], window[0], 0, 0))
        os.set_blocking(self._source, False)
        self._open = True
        self.finished = asyncio.create_task(self._carry(room))

    def _read(self) -> int:
        try:
            data = os.read(self._source, _CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # How a terminal says that its last writer has gone.
            data = b""
        if data:
            self._deliver(os.fsdecode(data))
        else:
            self._open = False
        return len(data)

    async def _carry(self, room: Callable[[], Awaitable[None]]) -> None:
        try:
            while self._open:
                await readable(self._source)
                self._read()
                await room()  # A slow reader of ringrun's output slows the writer, and fills no memory.
        finally:
            self._open = False
            os.close(self._source)

    def catch_up(self) -> None:
        """Deliver all that has been written so far."""
        budget = _MOST_BUFFERED
        while self._open and budget > 0 and (count := self._read()):
            budget -= count
