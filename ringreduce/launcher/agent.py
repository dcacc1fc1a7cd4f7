"""ringrun's deputy on one host. When its channel closes, for whatever reason, it ends all that it started."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import signal
import socket
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ringreduce.errors import RingreduceError
from ringreduce.launcher import probe
from ringreduce.launcher.channel import Channel, Message, append
from ringreduce.launcher.children import Children
from ringreduce.launcher.host_job import HostJob
from ringreduce.mpi import devices, library, tuning
from ringreduce.version import __version__

if TYPE_CHECKING:
    from ringreduce.launcher.keeper import Keeper

GRACE = 5.0  # Seconds between a signal that a rank can handle and SIGKILL.


class Agent:
    """Each `on_KIND` method serves one kind of message. Its result answers a message that has a ticket."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._children = Children()
        self._library = library.default()
        self._library.mpiexec()  # Report its absence now.
        self._jobs: dict[int, HostJob] = {}
        self._listener: asyncio.Server | None = None
        self._keeper: Keeper | None = None
        self._elastic: dict[str, str] = {}
        self._suspended = False  # By Ctrl-Z, along with ringrun.

    async def serve(self) -> None:
        self._serving = asyncio.current_task()
        tasks = set()
        try:
            while message := await self._channel.receive():
                tasks.add(task := asyncio.create_task(self._handle(message)))
                task.add_done_callback(tasks.discard)
        finally:
            self._serving = None
            jobs = list(self._jobs.values())
            saving = self._keeper and asyncio.create_task(self._keeper.close())  # SIGKILL may follow soon.
            await asyncio.gather(*(job.end_ranks(signal.SIGTERM, GRACE) for job in jobs))
            await asyncio.gather(*(job.clear() for job in jobs))
            await self._children.kill_all()
            if self._keeper and saving:
                await asyncio.gather(saving, self._keeper.close())

    def leave(self) -> None:
        if self._serving:  # Else it is cleaning up already.
            self._serving.cancel()

    async def _handle(self, message: Message) -> None:
        try:
            result = await getattr(self, f"on_{message['kind']}")(message)
        except (OSError, RingreduceError) as error:
            self._channel.send("refusal", reason=str(error))
        else:
            if "ticket" in message:
                self._channel.send("answer", ticket=message["ticket"], result=result)

    async def on_survey(self, message: Message) -> Message:
        """Describe this host's networks, and listen for the other agents' probes."""
        self._listener = await probe.listen(message["secret"])
        chosen = tuning.configured(self._library, os.environ) | dict(os.environ)
        return {
            "interfaces": [dataclasses.asdict(each) for each in devices.interfaces()],
            "ports": [dataclasses.asdict(each) for each in devices.rdma_ports()],
            "probe_port": self._listener.sockets[0].getsockname()[1],
            "choices": {name: chosen[name] for name in message["choices"] if chosen.get(name)},
        }

    async def on_probe(self, message: Message) -> list[str | None]:
        secret, source, timeout = message["secret"], message["source"], message["timeout"]
        targets = message["targets"]
        return await asyncio.gather(
            *(probe.attempt(secret, source, at, port, timeout) for at, port in targets)
        )

    async def on_stop_listening(self, message: Message) -> None:
        assert self._listener
        self._listener.close()

    async def on_keep(self, message: Message) -> None:
        """Serve an elastic job: hold its commits."""
        from ringreduce.elastic import vault
        from ringreduce.launcher.keeper import Keeper  # Other jobs start sooner without it.

        self._keeper = Keeper(self._channel, message["state_dir"])
        self._elastic = {vault.VARIABLE: self._keeper.vault.address}

    async def on_pulse(self, message: Message) -> None:
        """Show ringrun that this host lives, and leave the job if ringrun falls silent."""
        silence = message["silence"]
        pulse = asyncio.create_task(self._channel.beat_until_silence(silence, lambda: self._suspended))
        while not (await asyncio.wait([pulse], timeout=silence / 10))[0]:
            for job in self._jobs.values() if self._keeper and not self._suspended else ():
                job.look_for_frozen(silence / 10, silence)
        self.leave()  # The job has gone on without this host, or has gone.

    async def on_keeper(self, message: Message) -> Any:
        return await getattr(self._keeper, message["task"])(**message["arguments"])

    async def on_sweep(self, message: Message) -> None:
        """Between launches: what the last ranks left running may hold a GPU."""
        await self._children.kill_all()

    async def on_prepare(self, message: Message) -> None:
        job = HostJob(message, self._channel, self._children, self._library, self._elastic)
        self._jobs[message["job"]] = job

    async def on_call(self, message: Message) -> None:
        append(self._jobs[message["job"]].call_file, message["text"])

    async def on_mpiexec(self, message: Message) -> None:
        if job := self._jobs.get(message["job"]):
            job.start_mpiexec(message["placement"], message["arguments"])

    async def on_daemon(self, message: Message) -> None:
        if job := self._jobs.get(message["job"]):
            job.start_daemon(message["script"])

    async def on_stdin(self, message: Message) -> None:
        if job := self._jobs.get(message["job"]):
            job.feed(message["text"])

    async def on_signal(self, message: Message) -> None:
        self._suspended = message["number"] == signal.SIGSTOP
        for job in self._jobs.values():
            job.signal_ranks(message["number"])

    async def on_pause(self, message: Message) -> None:
        if job := self._jobs.get(message["job"]):
            job.pause_output(message["paused"])

    async def on_end(self, message: Message) -> bool:
        job = self._jobs.get(message["job"])
        return not job or await job.end_ranks(message["number"], message["grace"], message["patient"])

    async def on_clear(self, message: Message) -> None:
        if job := self._jobs.pop(message["job"], None):
            await job.clear()

    def introduction(self) -> dict[str, Any]:
        # Two names are one host if they share a kernel, a network and a host name.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        identity = f"{boot} {os.readlink('/proc/self/ns/net')} {socket.gethostname()}"
        return {
            "identity": identity,
            "vendor": self._library.vendor.value,
            "library": str(self._library.path),
        }


async def _run(opening: Awaitable[Channel]) -> None:
    channel = await opening
    channel.send("hello", version=__version__)  # Every version must understand this line.
    try:
        agent = Agent(channel)
    except RingreduceError as error:
        channel.send("refusal", reason=str(error))
        return
    channel.send("ready", **agent.introduction())
    serving = asyncio.create_task(agent.serve())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, agent.leave)
    await asyncio.wait([serving])
    if not serving.cancelled():
        serving.result()


def serve_socket(connection: socket.socket) -> None:
    asyncio.run(_run(Channel.over_socket(connection)))


def serve_standard_streams() -> None:
    asyncio.run(_run(Channel.over_pipes(os.dup(0), os.dup(1))))
