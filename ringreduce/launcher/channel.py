"""Messages between ringrun and an agent: one JSON object a line, over ssh, srun or a socket pair.

Strings travel as the bytes that the operating system has for them, whatever the two locales are.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Message = dict[str, Any]

_START = b'{"kind": '
_LONGEST_LINE = 1 << 24  # An environment and a command line of the largest size that Linux allows.


def encode(kind: str, **fields: Any) -> bytes:
    return os.fsencode(json.dumps({"kind": kind, **fields}, ensure_ascii=False)) + b"\n"


_BEAT = encode("beat")
_BEATS = 10


def pieces(file: Path) -> Iterator[str]:
    """A file's bytes, as strings that each fit into one message."""
    with file.open("rb") as stream:
        while data := stream.read(_LONGEST_LINE // 8):
            yield os.fsdecode(data)


def append(file: Path, piece: str) -> None:
    with file.open("ab") as stream:
        stream.write(os.fsencode(piece))


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._closed = False
        self._listening = False  # Not while the receiver is busy: then silence says nothing.
        self._missed_beats = 0

    @classmethod
    async def over_socket(cls, connection: socket.socket) -> Channel:
        return cls(*await asyncio.open_connection(sock=connection, limit=_LONGEST_LINE))

    @classmethod
    async def over_pipes(cls, incoming: int, outgoing: int) -> Channel:
        return cls(await pipe_reader(incoming, _LONGEST_LINE), await pipe_writer(outgoing))

    def send(self, kind: str, **fields: Any) -> None:
        """Queue a message. If the other end is gone, receive() says so."""
        if not (self._closed or self._writer.is_closing()):
            self._writer.write(encode(kind, **fields))

    async def drain(self) -> None:
        with contextlib.suppress(OSError):
            await self._writer.drain()

    async def receive(self) -> Message | None:
        """The next message, or None when the other end is gone."""
        self._listening = True
        with contextlib.suppress(OSError):
            while (line := await self._reader.readline()).endswith(b"\n"):
                self._missed_beats = 0
                if line != _BEAT and (start := line.find(_START)) >= 0:  # Login scripts print greetings.
                    self._listening = False
                    message: Message = json.loads(os.fsdecode(line[start:]))
                    return message
        return None

    async def beat_until_silence(self, seconds: float, excused: Callable[[], bool] = bool) -> None:
        """Return once the other end, which does the same, has sent nothing for that long.

        Beats are counted in place of time, so that being suspended ourselves blames nobody.
        """
        while self._missed_beats <= _BEATS:
            self.send("beat")
            await asyncio.sleep(seconds / _BEATS)
            self._missed_beats += self._listening and not excused()

    def close(self) -> None:
        """Send no more. Messages from the other end still arrive."""
        self._closed = True
        with contextlib.suppress(OSError):
            self._writer.write_eof()


async def pipe_reader(descriptor: int, limit: int = 1 << 16) -> asyncio.StreamReader:
    reader = asyncio.StreamReader(limit)
    pipe = os.fdopen(descriptor, "rb", 0)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
    return reader


async def pipe_writer(descriptor: int) -> asyncio.StreamWriter:
    loop = asyncio.get_running_loop()
    pipe = os.fdopen(descriptor, "wb", 0)
    protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())  # drain() needs its flow control.
    transport, _ = await loop.connect_write_pipe(lambda: protocol, pipe)
    return asyncio.StreamWriter(transport, protocol, None, loop)
