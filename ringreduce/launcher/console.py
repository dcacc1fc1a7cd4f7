"""ringrun's own standard streams: the ranks' output, labelled and in whole lines, and rank 0's input."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import queue
import re
import select
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ringreduce.launcher.failure import USAGE, LaunchError

STREAMS = {"stdout": 1, "stderr": 2}
Source = tuple[int | str, str]  # A rank or another speaker, and a stream.

_PIECES = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_LONGEST_HELD = 1 << 20
_BACKLOG = 64  # Writes that may wait for a slow reader before the ranks must.


class Labeller:
    """Merges several writers' bytes for one screen or file, so that no line holds text from two of them."""

    def __init__(self) -> None:
        self._owner: Source | None = None  # Who has written on the current line.
        self._labelled = False  # False again after a carriage return, as progress bars write.

    def merge(self, source: Source, label: bytes, data: bytes) -> bytes:
        result = bytearray()
        for piece in _PIECES.findall(data):
            if self._owner not in (None, source):
                result += self.break_line()
            moves_only = piece == b"\r" or (self._owner and piece in (b"\n", b"\r\n"))
            if not self._labelled and not moves_only:
                result += label
            result += piece
            self._labelled = not piece.endswith((b"\r", b"\n"))
            self._owner = None if piece.endswith(b"\n") else source
        return bytes(result)

    def break_line(self) -> bytes:
        owner, self._owner, self._labelled = self._owner, None, False
        return b"\n" if owner else b""


class Console:
    def __init__(
        self, size: int, timestamps: bool, folder: str | None, on_closed: Callable[[], None]
    ) -> None:
        self.windows = {
            name: tuple(os.get_terminal_size(fd)) for name, fd in STREAMS.items() if os.isatty(fd)
        }
        self._loop = asyncio.get_running_loop()
        self._timestamps, self._on_closed = timestamps, on_closed
        self._width = len(str(max(size - 1, 0)))
        self._folder = Path(folder) if folder else None
        # How long an unfinished line waits for its end: prompts should show at once, and logs stay whole.
        self._patience = 0.1 if self.windows else 2.0
        self._held: dict[Source, bytes] = {}
        self._timers: dict[Source, asyncio.TimerHandle] = {}
        first = Labeller()
        self._labellers = {"stdout": first, "stderr": first if os.path.sameopenfile(1, 2) else Labeller()}
        # A thread does the writing, so that a reader which has stopped cannot keep us from ending the job.
        self._writes: queue.Queue[tuple[int | Path, bytes]] = queue.Queue()
        self._failed: set[int | Path] = set()
        self.lost_output = False  # Not to a reader that has gone, which wanted no more.
        threading.Thread(target=self._write_forever, daemon=True).start()
        try:
            for file in (self._file(rank, name) for rank in range(size if folder else 0) for name in STREAMS):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(b"")
        except OSError as error:
            raise LaunchError(
                f"--output-filename: cannot write {error.filename}: {error.strerror}.", USAGE
            ) from None

    def _file(self, rank: int, stream: str) -> Path:
        assert self._folder
        return self._folder / f"rank.{rank:0{self._width}}" / stream

    def write(self, speaker: int | str, stream: str, text: str) -> None:
        source, data = (speaker, stream), os.fsencode(text)
        if self._folder and isinstance(speaker, int):
            self._writes.put((self._file(speaker, stream), data))
        data = self._held.pop(source, b"") + data
        cut = len(data) if len(data) > _LONGEST_HELD else data.rfind(b"\n") + 1
        if cut:
            self._release(source)
            self._show(source, data[:cut])
        if data[cut:]:
            self._held[source] = data[cut:]
            if source not in self._timers:
                self._timers[source] = self._loop.call_later(self._patience, self._release, source)

    def _release(self, source: Source) -> None:
        if timer := self._timers.pop(source, None):
            timer.cancel()
        if data := self._held.pop(source, b""):
            self._show(source, data)

    def _show(self, source: Source, data: bytes) -> None:
        speaker, stream = source
        label = f"[{speaker}] " if isinstance(speaker, int) else speaker
        label = time.strftime("%Y-%m-%d %H:%M:%S ") + label if self._timestamps else label
        self._writes.put((STREAMS[stream], self._labellers[stream].merge(source, label.encode(), data)))

    def say(self, message: str) -> None:
        self.write("", "stderr", f"ringrun: {message}\n")

    def congested(self) -> bool:
        return self._writes.qsize() > _BACKLOG

    async def flush(self) -> None:
        for source in list(self._held):
            self._release(source)
        for stream, labeller in self._labellers.items():
            self._writes.put((STREAMS[stream], labeller.break_line()))
        while self._writes.unfinished_tasks:
            await asyncio.sleep(0.001 if self._writes.unfinished_tasks < 4 else 0.02)

    def _write_forever(self) -> None:
        while True:
            target, data = self._writes.get()
            try:
                if target not in self._failed:
                    _write_all(target, data)
            except OSError as error:
                self._failed.add(target)
                if error.errno == errno.EPIPE:
                    self._loop.call_soon_threadsafe(self._on_closed)
                else:
                    self.lost_output = True
                    name = target if isinstance(target, Path) else "its own output"
                    self._loop.call_soon_threadsafe(self.say, f"cannot write to {name}: {error.strerror}.")
            self._writes.task_done()

    def read_input(self, deliver: Callable[[str], None]) -> None:
        """Have one piece of standard input delivered when there is one; empty text is its end."""

        def read() -> None:
            text = os.fsdecode(_read_input())
            with contextlib.suppress(RuntimeError):  # The job is over and the loop closed.
                self._loop.call_soon_threadsafe(deliver, text)

        threading.Thread(target=read, daemon=True).start()


def _write_all(target: int | Path, data: bytes) -> None:
    if isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)  # An elastic job gains ranks.
        with target.open("ab") as file:  # Not kept open: a large job has more files than we have descriptors.
            file.write(data)
        return
    while data:
        select.select([], [target], [])  # Whoever shares the descriptor may have made it non-blocking.
        with contextlib.suppress(BlockingIOError):
            data = data[os.write(target, data) :]


def _in_background() -> bool:
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:  # It is not our terminal.
        return False


def _read_input() -> bytes:
    while True:
        try:
            select.select([0], [], [])
            if _in_background():
                time.sleep(0.5)  # Reading the terminal now would stop us.
                continue
            return os.read(0, 1 << 16)
        except BlockingIOError:
            continue
        except OSError:
            return b""
