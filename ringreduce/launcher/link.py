"""ringrun's end of the connection to one host's agent."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from ringreduce.launcher import agent
from ringreduce.launcher.channel import Channel, Message
from ringreduce.launcher.children import rename_process
from ringreduce.launcher.failure import LaunchError
from ringreduce.launcher.hosts import Host
from ringreduce.version import __version__

Listener = Callable[["Link", Message], Awaitable[None]]

NO_JOB = -1  # Its listener gets the messages that belong to none.


class Link:
    def __init__(
        self, host: Host, channel: Channel, pid: int, explain_loss: Callable[[], Awaitable[str]]
    ) -> None:
        self.host = host
        self.about: Message = {}  # The agent's introduction.
        self.listeners: dict[int, Listener] = {}  # By job.
        self.lost: asyncio.Future[LaunchError] = asyncio.get_running_loop().create_future()
        self._channel, self._pid, self._explain_loss = channel, pid, explain_loss
        self._tickets = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reading = asyncio.create_task(self._read())
        self._beating: asyncio.Task[None] | None = None

    def expect_pulse(self, silence: float) -> None:
        """Count the host as lost after that many seconds without a word; 0 is never."""

        async def watch() -> None:
            await self._channel.beat_until_silence(silence)
            self.lose(f"it has been frozen or unreachable for {silence:g} s (--silence-seconds).")

        if silence:
            self.send("pulse", silence=silence)
            self._beating = asyncio.create_task(watch())

    def send(self, kind: str, **fields: Any) -> None:
        self._channel.send(kind, **fields)

    async def ask(self, kind: str, **fields: Any) -> Any:
        ticket = next(self._tickets)
        self._answers[ticket] = asyncio.get_running_loop().create_future()
        self.send(kind, ticket=ticket, **fields)
        return await self._unless_lost(self._answers[ticket])

    async def ready(self) -> None:
        await self._unless_lost(self._ready)

    async def _unless_lost(self, future: asyncio.Future[Any]) -> Any:
        await asyncio.wait([future, self.lost], return_when=asyncio.FIRST_COMPLETED)
        if not future.done():
            raise self.lost.result()
        return future.result()

    def lose(self, reason: str) -> None:
        if not self.lost.done():
            self.lost.set_result(LaunchError(f"{self.host.name}: {reason}"))

    async def _read(self) -> None:
        while message := await self._channel.receive():
            kind = message["kind"]
            if kind == "hello" and message["version"] != __version__:
                self.lose(
                    f"it has ringreduce {message['version']}, but ringrun is {__version__}. "
                    "Install the same version on every host."
                )
                return
            if kind == "ready":
                self.about = message
                self._ready.set_result(None)
            elif kind == "refusal":
                self.lose(message["reason"])
            elif kind == "answer":
                self._answers.pop(message["ticket"]).set_result(message["result"])
            elif listener := self.listeners.get(message.get("job", NO_JOB)):
                await listener(self, message)
        self.lose(await self._explain_loss())

    async def close(self, patience: float) -> None:
        """Let the agent clean up and go. Cut the connection of one that does not."""
        self._channel.close()
        if self._beating:
            self._beating.cancel()
        if self.about:
            await asyncio.wait([self._reading], timeout=patience)
        if self._pid and not (self.about and self._reading.done()):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
        self._reading.cancel()


def unanswered(host: Host, program: str, timeout: float) -> str:
    return (
        f"{host.name}: no answer through {program} within {timeout:g} s. "
        "Check that the host is up and lets you in, or raise --start-timeout."
    )


def check_same_mpi(links: Sequence[Link]) -> None:
    first = links[0]
    for each in links:
        if each.about["vendor"] != first.about["vendor"]:
            raise LaunchError(
                f"{each.host.name} has {each.about['vendor']}, but {first.host.name} has "
                f"{first.about['vendor']}. Install the same MPI on every host."
            )


def fork_agent(exports: Mapping[str, str]) -> socket.socket:
    """Start this host's agent without a second interpreter start. Call it before any thread or event loop."""
    ours, theirs = socket.socketpair()
    if os.fork():
        theirs.close()
        return ours
    try:
        ours.close()
        rename_process(b"ring-agent")  # Whoever kills ringrun by name must leave it to clean up.
        os.environ.update(exports)
        os.setsid()  # Ctrl-C is for ringrun alone, which decides what the ranks get.
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(nothing, 1)
        agent.serve_socket(theirs)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


async def to_forked(host: Host, connection: socket.socket) -> Link:
    async def explain() -> str:
        return "ringrun's agent there was killed."

    return Link(host, await Channel.over_socket(connection), 0, explain)
