"""The side process that watches one host's ranks. It lives as long as they do.

Host 0's warden has the judge, and the others relay to it. One that cannot reach it judges what it can see.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ringreduce.watchdog import network, reports
from ringreduce.watchdog.judge import Judge
from ringreduce.watchdog.network import BROKEN, Line
from ringreduce.watchdog.plan import (
    AFTERMATH_SECONDS,
    LONGEST_MESSAGE,
    Message,
    Plan,
    encode,
)
from ringreduce.watchdog.ward import Ward

_HEAD_START = 0.3  # Seconds by which the culprits exit first, so that the launcher names one of them.
_SAVING_SECONDS = 30.0  # For a rank that handles SIGTERM. Slurm and Kubernetes allow as much.
_MOST_STRANGERS = 256  # Connections that have yet to prove themselves. The oldest make room.


class Warden:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._timing, self._secret = plan, plan.timing, bytes.fromhex(plan.secret)
        self._judge = Judge(plan.hosts, plan.timing, self._order, self._print, plan.abrupt)
        own = zip(plan.hosts[plan.host][1], plan.pids, strict=True)
        self._wards = {rank: Ward(rank, pid, plan.timing, self._tell) for rank, pid in own}
        self._peers: dict[int, Line] = {}  # By host. Only host 0 has more than one.
        self._silent_for: dict[int, float] = {}
        self._backlog: list[Message] | None = [] if plan.host else None  # Until the judge is reached.
        self._strangers: dict[Line, None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._printer = ThreadPoolExecutor(1)  # A slow reader of the job's output must not stop the clock.
        self._printed: Awaitable[object] = self._print("")
        self._news = asyncio.Event()
        self._ending = False

    async def run(self) -> None:
        plan = self._plan
        options: dict[str, Any] = {"limit": LONGEST_MESSAGE, "backlog": socket.SOMAXCONN}
        local = socket.socket(fileno=plan.local_listener)
        servers = [await asyncio.start_unix_server(self._accept_rank, sock=local, **options)]
        if plan.network_listener is not None:
            listener = socket.socket(fileno=plan.network_listener)
            servers.append(await asyncio.start_server(self._accept_host, sock=listener, **options))
            self._spawn(self._await_hosts())
        self._spawn(self._relay() if plan.host else self._judge.run())
        self._spawn(self._keep_time())
        while not all(ward.gone for ward in self._wards.values()) or self._judge.is_busy():
            self._news.clear()
            await self._news.wait()
        for line in self._peers.values():
            line.send({"kind": "bye"})
        with contextlib.suppress(*BROKEN):
            await asyncio.wait_for(self._printed, 2)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except Exception:  # Half a watchdog could end a healthy job. The ranks will warn that it is gone.
                traceback.print_exc()
                os._exit(1)

        self._tasks.add(asyncio.create_task(guarded()))

    async def _keep_time(self) -> None:
        tick, then = self._timing.tick, time.monotonic()
        while True:
            await asyncio.sleep(tick)
            # If this process was suspended too, the others have had no chance to be heard.
            elapsed, then = min(time.monotonic() - then, 2 * tick), time.monotonic()
            for ward in self._wards.values():
                ward.tick(elapsed)
            for host, line in self._peers.items():
                line.send({"kind": "beat"})
                self._miss(host, self._silent_for[host], elapsed)
            self._judge.tick(elapsed)
            self._news.set()

    def _miss(self, host: int, before: float, elapsed: float) -> None:
        self._silent_for[host] = after = before + elapsed
        if before <= self._timing.quiet < after:
            self._judge.hear_of_host(host, "unreachable")
        # The judge knows better which side is cut off, so it gets to speak first.
        limit = self._timing.silence + self._timing.tick * (8 if self._plan.host == 1 else 14)
        if self._plan.host and before <= limit < after:
            self._spawn(self._judge.run())

    async def _admit(self, line: Line, proof: Awaitable[None]) -> Any:
        """What the other end says first, if it knows the secret."""
        self._strangers[line] = None
        if len(self._strangers) > _MOST_STRANGERS + len(self._plan.hosts) + 2 * len(self._wards):
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.writer.close()
        try:
            await proof
            return json.loads(await line.reader.readuntil())
        except BROKEN:
            line.writer.close()
            return None
        finally:
            self._strangers.pop(line, None)

    async def _accept_rank(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        line = Line(reader, writer)
        if hello := await self._admit(line, line.expect(self._secret)):
            purpose, rank, verdict_file = hello
            ward = self._wards[rank]
            ward.verdict_file = verdict_file
            await (ward.hear_talk if purpose == "talk" else ward.hear_pulse)(line)

    async def _accept_host(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        line = Line(reader, writer)
        if hello := await self._admit(line, line.authenticate(self._secret, b"judge", b"warden")):
            await self._listen(hello["host"], line, self._judge.hear)

    async def _await_hosts(self) -> None:
        await asyncio.sleep(self._timing.connect)
        absent = [
            host for number, host in enumerate(self._plan.hosts[1:], 1) if number not in self._silent_for
        ]
        if absent and not self._ending:
            self._print(reports.not_connected(absent, self._plan))

    async def _relay(self) -> None:
        plan = self._plan
        line = await network.dial(plan.judge_addresses, plan.judge_port, self._secret, plan.timing.connect)
        backlog, self._backlog = self._backlog or [], None
        if line:
            for message in [{"host": plan.host}, *backlog]:
                line.send(message)
            await self._listen(0, line, self._obey)
        await self._judge.run()

    async def _listen(self, host: int, line: Line, react: Callable[[Message], None]) -> None:
        self._peers[host], self._silent_for[host] = line, 0.0
        fate = "lost"
        async for message in line.messages():
            if self._silent_for[host] > self._timing.quiet:
                self._judge.hear_of_host(host, "reachable")
            self._silent_for[host] = 0.0
            if message["kind"] == "bye":
                fate = "closed"
            elif message["kind"] != "beat":
                react(message)
        del self._peers[host]
        self._judge.hear_of_host(host, fate)

    def _tell(self, message: Message) -> None:
        self._judge.hear(message)
        if self._backlog is not None:
            self._backlog.append(message)
        elif 0 in self._peers:
            self._peers[0].send(message)
        self._news.set()

    def _order(self, order: Message) -> None:
        for line in () if self._plan.host else self._peers.values():
            line.send(order)
        self._obey(order)

    def _obey(self, order: Message) -> None:
        if order["kind"] == "end":
            if not self._ending:
                self._ending = True
                self._judge.adjourn()
                for path in {ward.verdict_file for ward in self._wards.values() if ward.verdict_file}:
                    _write_verdict(path, order["cause"], order["ranks"])
                self._spawn(self._end(order["cause"], order["ranks"]))
        else:
            for ward in self._wards.values():
                if order.get("to", ward.rank) == ward.rank:
                    ward.pass_on(order)

    async def _end(self, cause: str, culprits: list[int]) -> None:
        wards = self._wards.values()
        if cause == "died":
            await asyncio.sleep(AFTERMATH_SECONDS - _HEAD_START)
            for ward in wards:
                if ward.rank in culprits and ward.raised:  # A framework can take seconds to unload.
                    ward.order_exit()
            await asyncio.sleep(_HEAD_START)
            first = [ward for ward in wards if ward.rank not in culprits and not ward.catches_sigterm()]
            first += [ward for ward in wards if ward.doomed]
        else:
            with contextlib.suppress(*BROKEN):
                await asyncio.wait_for(asyncio.shield(self._printed), 1)
            for ward in wards:
                if ward.rank in culprits:
                    ward.order_exit()
            await asyncio.sleep(_HEAD_START)
            first = list(wards)
        for ward in first:
            ward.order_exit()
        await asyncio.sleep(_SAVING_SECONDS if cause == "died" else 0)
        for ward in wards:
            ward.order_exit()
        await asyncio.sleep(1)
        for ward in wards:
            ward.signal(signal.SIGKILL)

    def _print(self, text: str) -> Awaitable[object]:
        def write() -> None:
            with contextlib.suppress(OSError):
                sys.stderr.buffer.write(text.encode(errors="backslashreplace"))
                sys.stderr.buffer.flush()

        self._printed = asyncio.get_running_loop().run_in_executor(self._printer, write)
        return self._printed


def _write_verdict(path: str, cause: str, ranks: list[int]) -> None:
    """For a launcher that starts the job again. Hosts may share the file, and the first verdict stands."""
    if not (os.path.exists(path) and os.path.getsize(path)):
        draft = f"{path}.{os.urandom(6).hex()}"
        with contextlib.suppress(OSError):
            with open(draft, "xb") as file:
                file.write(encode({"cause": cause, "ranks": ranks}))
            os.replace(draft, path)


def main() -> None:
    with open(int(sys.argv[2]), "rb") as file:
        plan = Plan.decode(file.read())

    async def serve() -> None:
        await Warden(plan).run()
        os._exit(0)  # The launcher waits for our end of its pipe.

    asyncio.run(serve())
