"""An agent's part in elastic training: it holds its host's commits, and writes them to disk."""

from __future__ import annotations

import asyncio
import base64
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ringreduce.elastic.disk import StateFolder
from ringreduce.elastic.layout import Header
from ringreduce.elastic.vault import Vault
from ringreduce.errors import RingreduceError
from ringreduce.launcher.channel import Channel

T = TypeVar("T")

_LOOK_SECONDS = 0.2
_REST = 4  # Times the length of a write. Frequent commits must not take a whole core, or the whole disk.
_PIECE_BYTES = 4 << 20


class Keeper:
    """ringrun calls its public coroutines by name."""

    def __init__(self, channel: Channel, state_dir: str | None) -> None:
        self.vault = Vault.create()
        self._channel, self._state_dir = channel, state_dir
        self._folder: StateFolder | None = None
        self._writes = False
        self._saved = 0
        self._complaint: str | None = None
        self._busy = asyncio.Lock()
        self._arriving = bytearray()
        self._watching = asyncio.create_task(self._watch())

    def _number(self) -> int:
        header = self.vault.newest()
        return header.number if header else 0

    async def _aside(self, work: Callable[[], T]) -> T:
        async def alone() -> T:
            async with self._busy:
                return await asyncio.to_thread(work)

        return await asyncio.shield(alone())  # A thread cannot be cancelled, so its lock must not be.

    def _opened_folder(self) -> StateFolder:
        assert self._state_dir
        self._folder = self._folder or StateFolder(self._state_dir)
        return self._folder

    async def _watch(self) -> None:
        told = 0
        while True:
            began = time.monotonic()
            if (number := self._number()) > told:
                self._channel.send("committed", number=(told := number))
            if self._writes:
                await self.save()
            await asyncio.sleep(max(_LOOK_SECONDS, _REST * (time.monotonic() - began)))

    async def close(self) -> None:
        self._watching.cancel()
        if self._writes:
            await self.save()

    async def newest(self) -> Header | None:
        return self.vault.newest()

    async def begin(self, writes: bool) -> None:
        self._writes, self.vault.regroup = writes, False

    async def regroup(self) -> None:
        self.vault.regroup = True

    async def save(self) -> bool:
        """Whether the newest commit is on disk now. A full disk is reported, and training goes on."""

        def write() -> None:
            if self._number() > self._saved:
                with self.vault.reading() as (header, body):
                    self._opened_folder().save(header, body)
                self._saved = header.number

        try:
            await self._aside(write)
        except (OSError, RingreduceError) as error:
            complaint = f"cannot write to --state-dir {self._state_dir}: {_reason(error)}"
            if complaint != self._complaint:
                self._channel.send("note", text=complaint)
            self._complaint = complaint
        else:
            self._complaint = None
        return self._complaint is None

    async def load(self, above: int) -> dict[str, Any]:
        notes: list[str] = []
        before = self._number()
        try:
            damaged = await self._aside(lambda: self._opened_folder().load(self.vault, above, notes.append))
        except (OSError, RingreduceError) as error:
            return {"problem": f"cannot use --state-dir {self._state_dir}: {_reason(error)}"}
        if self._number() > before:
            self._saved = self._number()
        return {"notes": notes, "damaged": damaged, "number": self._number()}

    async def give(self, start: int) -> str:
        """A piece of the newest commit's body."""
        async with self._busy:
            with self.vault.reading() as (_, body):
                return base64.b64encode(body[start : start + _PIECE_BYTES]).decode()

    async def take(self, fields: list[int], start: int, piece: str) -> int:
        """Return how much of the body has come."""
        header = Header(*fields)
        self._arriving[start:] = base64.b64decode(piece)
        if (count := len(self._arriving)) == header.length:
            body, self._arriving = self._arriving, bytearray()
            await self._aside(partial(self.vault.store_copy, header, memoryview(body)))
        return count


def _reason(error: Exception) -> str:
    return f"{error.strerror}." if isinstance(error, OSError) else str(error)
