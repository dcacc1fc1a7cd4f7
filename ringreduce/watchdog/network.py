"""The wardens' connections. Nothing that arrives is parsed until its sender has proved to know the secret."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import os
from collections.abc import AsyncIterator, Sequence

from ringreduce.watchdog.plan import LONGEST_MESSAGE, SECRET_BYTES, Message, encode

_HEAD_START = 0.2  # Seconds that each address gets before the next is tried as well.
BROKEN = (OSError, EOFError, asyncio.TimeoutError)


class Line:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    def write(self, data: bytes) -> None:
        if not self.writer.is_closing():
            self.writer.write(data)

    def send(self, message: Message) -> None:
        self.write(encode(message))

    async def messages(self) -> AsyncIterator[Message]:
        with contextlib.suppress(*BROKEN):
            while True:
                yield json.loads(await self.reader.readuntil())

    async def authenticate(self, secret: bytes, own_role: bytes, its_role: bytes) -> None:
        """Each side signs the other's random challenge, so the secret itself never travels."""
        challenge = os.urandom(SECRET_BYTES)
        self.write(challenge)
        its_challenge = await self.reader.readexactly(SECRET_BYTES)
        self.write(hmac.digest(secret, own_role + its_challenge + challenge, "sha256"))
        await self.expect(hmac.digest(secret, its_role + challenge + its_challenge, "sha256"))

    async def expect(self, proof: bytes) -> None:
        if not hmac.compare_digest(await self.reader.readexactly(len(proof)), proof):
            raise PermissionError("not a member of this job")


async def dial(addresses: Sequence[str], port: int, secret: bytes, patience: float) -> Line | None:
    """The first connection on which the judge's warden answers."""
    found: asyncio.Future[Line] = asyncio.get_running_loop().create_future()

    async def attempt(address: str, delay: float) -> None:
        await asyncio.sleep(delay)
        while True:
            with contextlib.suppress(*BROKEN):
                line = Line(*await asyncio.open_connection(address, port, limit=LONGEST_MESSAGE))
                with contextlib.ExitStack() as unless_kept:
                    unless_kept.callback(line.writer.close)
                    await line.authenticate(secret, b"warden", b"judge")
                    if not found.done():
                        found.set_result(line)
                        unless_kept.pop_all()
                    return
            await asyncio.sleep(1)

    attempts = [asyncio.create_task(attempt(each, _HEAD_START * i)) for i, each in enumerate(addresses)]
    await asyncio.wait([found], timeout=patience)
    for each in attempts:
        each.cancel()
    return found.result() if found.done() else None
