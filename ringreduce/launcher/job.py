"""One run of a command on the hosts' agents, from mpiexec's start to the verdict."""

from __future__ import annotations

import asyncio
import itertools
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ringreduce.errors import name_hosts, name_ranks
from ringreduce.launcher.agent import GRACE
from ringreduce.launcher.channel import Message, append, pieces
from ringreduce.launcher.failure import LaunchError, cannot_run, describe_exit, shell_status
from ringreduce.launcher.link import Link

# Seconds from the first sign of trouble to SIGTERM. Ranks that fail together get to say why, and the report
# of a rank's own exit can overtake MPI's vaguer one.
_AFTERMATH = 1.0
# The same, and the grace that follows, for ranks that will start again: their work is saved already.
_HASTY_AFTERMATH, _HASTY_GRACE = 0.3, 1.0
# Seconds that MPI's own messages wait. Those about a failure that we explain better are never shown.
_BANNER_DELAY = 0.5
_numbers = itertools.count()


class Output(Protocol):
    def write(self, speaker: int | str, stream: str, text: str) -> None: ...
    def congested(self) -> bool: ...


@dataclass(frozen=True)
class Site:
    """One host as a job uses it."""

    link: Link
    ranks: int
    address: str = "localhost"
    interface: str = ""
    defaults: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Order:
    command: Sequence[str]
    exports: Mapping[str, str]
    mpi_arguments: Sequence[str]
    start_timeout: float
    windows: Mapping[str, Sequence[int]] = field(default_factory=dict)
    call_folder: Path | None = None  # ringreduce.run's: `call` goes to every host, and outcomes come back.
    relaunches: bool = False


class Job:
    def __init__(self, sites: Sequence[Site], order: Order, output: Output) -> None:
        self.hungry = asyncio.Event()  # Set when rank 0 can take more input.
        self._number = next(_numbers)
        self._sites, self._order, self._output = sites, order, output
        self._size = sum(site.ranks for site in sites)
        self._homes: dict[int, Link] = {}
        self._finished: list[int] = []
        self._failure: LaunchError | None = None  # A cause that a rank or ringrun itself vouches for.
        self._suspicion: str | None = None  # A symptom that MPI showed.
        self._hearsay = False  # The failure is a watchdog's word on a rank that may yet speak for itself.
        self._withheld = ""
        self._signal: int = signal.SIGTERM
        self._grace = _HASTY_GRACE if order.relaunches else GRACE
        self._troubled = False
        self._over = asyncio.Event()
        self._exits = 0
        self._in_init: dict[int, bool] = {}  # For each rank that has called MPI_Init, whether it still waits.
        self._paused = False
        self._mpi_may_explain = False  # A rank has failed, and we know only its status.
        self._outcomes: dict[int, int] = {}  # Rank -> how many came before it.

    @property
    def began(self) -> bool:
        return bool(self._homes)

    async def run(self) -> None:
        """Return if every rank exits with 0, or else raise LaunchError. Either way no process is left."""
        loop = asyncio.get_running_loop()
        order = {name: getattr(self._order, name) for name in ("command", "exports", "windows")}
        order |= {"job": self._number, "first_interface": self._sites[0].interface}
        for site in self._sites:
            site.link.listeners[self._number] = self._hear
            site.link.lost.add_done_callback(self._lose_host)
            site.link.send("prepare", interface=site.interface, defaults=site.defaults, **order)
            for piece in pieces(self._order.call_folder / "call") if self._order.call_folder else ():
                site.link.send("call", job=self._number, text=piece)
        placement = [(site.address, site.ranks) for site in self._sites]
        self._sites[0].link.send(
            "mpiexec", job=self._number, placement=placement, arguments=self._order.mpi_arguments
        )
        deadline = loop.call_later(self._order.start_timeout, self._check_started)
        try:
            await self._over.wait()
        finally:
            deadline.cancel()
            self._over.set()
            self._show_mpi_output(regardless=self._mpi_may_explain)
            self._troubled = True
            await self._end()
            for site in self._sites:
                del site.link.listeners[self._number]
                site.link.lost.remove_done_callback(self._lose_host)
        if verdict := self._verdict():
            raise verdict

    async def _end(self) -> None:
        """In two steps, because a rank that is still saving its work dies with any host's daemon."""
        links, succeeded = [site.link for site in self._sites], len(self._finished) == self._size
        terms = {"number": self._signal, "grace": self._grace, "patient": succeeded}
        complete = await self._ask(links, "end", self._grace + 2, **terms)
        for link in links:
            if link not in complete:  # It is frozen or gone, and not waited for twice.
                link.send("clear", job=self._number)
        await self._ask(list(complete), "clear", 1.5)
        if succeeded and (held := [link.host.name for link in complete if not complete[link]]):
            self._output.write(
                "",
                "stderr",
                f"ringrun: on {', '.join(held)}, a process that a rank started still held its output open "
                f"after {self._grace:g} s, and was killed. Let the rank wait for it.\n",
            )

    async def _ask(
        self, links: list[Link], kind: str, patience: float, **fields: float
    ) -> dict[Link, object]:
        """The answers that came in time."""
        asking = (asyncio.wait_for(link.ask(kind, job=self._number, **fields), patience) for link in links)
        answers = zip(links, await asyncio.gather(*asking, return_exceptions=True), strict=True)
        return {link: answer for link, answer in answers if not isinstance(answer, BaseException)}

    def _lose_host(self, lost: asyncio.Future[LaunchError]) -> None:
        self.fail(lost.result())

    def stop(self, reason: LaunchError, forward: int) -> None:
        """End the job at the user's wish, sending the ranks the signal `forward`."""
        if not self._over.is_set():
            self._signal, self._grace = forward, GRACE
        self.fail(reason)

    def fail(self, error: LaunchError) -> None:
        """End the job now."""
        if not self._over.is_set():
            self._failure = self._failure or error
            self._over.set()

    def feed(self, text: str) -> None:
        self._homes[0].send("stdin", job=self._number, text=text)

    def _sense_trouble(self) -> None:
        if not self._troubled:
            self._troubled = True
            delay = _HASTY_AFTERMATH if self._order.relaunches else _AFTERMATH
            asyncio.get_running_loop().call_later(delay, self._over.set)

    def _regulate_output(self) -> None:
        """Agents hold output back for a slow reader. If we did, news of a failure would wait behind it."""
        congested = self._output.congested() and not self._over.is_set()
        if congested != self._paused:
            self._paused = congested
            for site in self._sites:
                site.link.send("pause", job=self._number, paused=congested)
        if congested:
            asyncio.get_running_loop().call_later(0.005, self._regulate_output)

    def _check_init(self, confirmed: bool = False) -> None:
        """MPI_Init waits for ever for a rank that has exited."""
        if not self._finished or not any(self._in_init.values()):
            return
        if not (gone := sorted(set(self._finished) - self._in_init.keys())):
            return
        if confirmed:
            self.fail(self._left_early(gone, "without calling init(), in which others wait for it."))
        else:  # It may have used MPI without us, and news that the others are through may be on its way.
            asyncio.get_running_loop().call_later(_AFTERMATH, self._check_init, True)

    def _left_early(self, ranks: list[int], when: str) -> LaunchError:
        hosts = name_hosts(self._homes[rank].host.name for rank in ranks)
        return LaunchError(
            f"{name_ranks(ranks)} on {hosts} exited with status 0 {when} "
            "Every rank must call init(), and none may use os._exit()."
        )

    def _show_mpi_output(self, regardless: bool = False) -> None:
        if regardless or not self._troubled:
            self._output.write("[mpi] ", "stderr", self._withheld)
            self._withheld = ""

    def _check_started(self) -> None:
        started = list(self._homes.values())
        if len(started) < self._size:
            late = [site.link.host.name for site in self._sites if started.count(site.link) < site.ranks]
            wait = f"{self._order.start_timeout:g} s (--start-timeout)"
            self.fail(
                LaunchError(f"MPI did not start the ranks on {', '.join(late)} within {wait}.", hosts=late)
            )

    async def _hear(self, link: Link, message: Message) -> None:
        kind, rank = message["kind"], message.get("rank", -1)
        if kind == "output":
            self._output.write(rank, message["stream"], message["text"])
            if not self._paused:
                self._regulate_output()
        elif kind == "init":
            self._in_init[rank] = message["waiting"]
            self._check_init()
        elif kind == "mpi_output":
            self._withheld += message["text"]
            asyncio.get_running_loop().call_later(_BANNER_DELAY, self._show_mpi_output)
        elif kind == "daemon_wanted":
            for site in self._sites:
                if site.address == message["address"]:
                    site.link.send("daemon", job=self._number, script=message["script"])
        elif kind == "started":
            self._homes[rank] = link
            if rank == 0:
                self.hungry.set()
        elif kind == "hungry":
            self.hungry.set()
        elif kind == "not_started":
            self.fail(
                cannot_run(self._order.command[0], link.host.name, message["errno"], message["shebang"])
            )
        elif kind == "outcome" and self._order.call_folder:
            position = self._outcomes.setdefault(rank, len(self._outcomes))
            append(self._order.call_folder / f"outcome.{position}.{rank}", message["text"])
        elif kind == "exited":
            self._note_exit(rank, link.host.name, message["code"], message["verdict"])
        elif kind == "frozen":
            self.fail(self._blame([rank], "frozen", 128 + signal.SIGSTOP))
        elif kind == "broken":
            self.fail(
                LaunchError(
                    f"{link.host.name}: {message['what']}.", symptom=message["what"], hosts=[link.host.name]
                )
            )
        elif kind == "lost" and not self._over.is_set():
            if not self._suspicion or self._suspicion.startswith("MPI dropped"):
                self._suspicion = f"{message['what']} on {link.host.name}"
            self._sense_trouble()

    def _blame(self, ranks: list[int], cause: str, status: int) -> LaunchError:
        hosts = list(dict.fromkeys(self._homes[rank].host.name for rank in ranks))
        what = {"frozen": "froze or could not be reached", "died": "died"}.get(cause, f"caused a {cause}")
        message = f"{name_ranks(ranks)} on {name_hosts(hosts)} {what}."
        return LaunchError(message, status, symptom=cause, hosts=hosts, rank=ranks[0])

    def _note_exit(self, rank: int, host: str, code: int, verdict: Message | None) -> None:
        self._exits += 1
        if code == 0:
            self._finished.append(rank)
            self._check_init()
        elif not self._failure or (self._hearsay and not verdict):
            how, status = describe_exit(code), shell_status(code)
            self._failure = LaunchError(
                f"rank {rank} on {host} {how}.", status, symptom=how, hosts=[host], rank=rank
            )
            culprits = [each for each in verdict["ranks"] if each in self._homes] if verdict else []
            if verdict and culprits:  # This rank only did as its watchdog said.
                self._failure = self._blame(culprits, verdict["cause"], status)
            self._mpi_may_explain = not verdict
            self._hearsay = bool(verdict and verdict["cause"] == "died")
            self._sense_trouble()
        if self._exits == self._size:
            self._over.set()

    def _verdict(self) -> LaunchError | None:
        if self._failure or len(self._finished) == self._size:
            return self._failure
        if self._finished:
            return self._left_early(self._finished, "while others still ran, and MPI ended the job.")
        return LaunchError(f"the job was cut short: {self._suspicion}.\n{self._withheld}".rstrip())
