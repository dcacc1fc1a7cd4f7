"""The hosts that an elastic job could use: those that are listed, reachable and not blacklisted."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable

from ringreduce.launcher import remote
from ringreduce.launcher.channel import Message
from ringreduce.launcher.elastic.discovery import discover
from ringreduce.launcher.elastic.terms import Terms
from ringreduce.launcher.failure import LaunchError
from ringreduce.launcher.hosts import Host
from ringreduce.launcher.job import Site
from ringreduce.launcher.link import NO_JOB, Link, check_same_mpi, unanswered
from ringreduce.launcher.plan import Plan, forwarded

_LOOK_SECONDS = 1.0


class Pool:
    def __init__(self, plan: Plan, terms: Terms, links: list[Link], say: Callable[[str], None]) -> None:
        """`links` is kept up to date with every connection that is yet to be closed."""
        self.changed = asyncio.Event()
        self.last_commit = 0  # The highest number that any agent has reported.
        self._plan, self._terms, self._open, self._say = plan, terms, links, say
        self._listed = {host.name: host for host in terms.hosts}
        self._ready: dict[str, Link] = {}
        self._joining: set[str] = set()
        self._barred: dict[str, float] = {}  # Until when.
        self._offences: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def links(self) -> list[Link]:
        """Also those that get no ranks: they may hold a commit."""
        return [link for link in self._ready.values() if not link.lost.done()]

    async def open(self) -> None:
        """Try every host once, and then go on looking in the background."""
        await self._discover()
        self._reach_out()
        await asyncio.gather(*self._tasks)
        self._keep(asyncio.create_task(self._watch()))

    async def close(self) -> None:
        for task in (tasks := list(self._tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def wait(self, timeout: float) -> None:
        """Until the hosts may have changed."""
        self.changed.clear()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.changed.wait(), timeout)

    def room(self) -> dict[Link, int]:
        """The slots that can be used now."""
        room: dict[Link, int] = {}
        by_identity: dict[str, Link] = {}  # One host may be listed under two names.
        for name, host in self._listed.items():
            if (link := self._ready.get(name)) and not link.lost.done() and not self._is_barred(name):
                link = by_identity.setdefault(link.about["identity"], link)
                room[link] = room.get(link, 0) + host.slots
        return room

    def placement(self) -> list[Site]:
        sites, left = [], self._terms.most
        for link, slots in self.room().items():
            if count := int(min(slots, left)):
                sites.append(Site(link, count))
                left -= count
        return sites

    def blacklist(self, name: str, reason: str = "") -> None:
        """Each further time doubles the wait."""
        if not self._is_barred(name):
            shortest, longest = self._terms.cooldown
            seconds = min(longest, shortest * 2 ** min(self._offences[name], 30))
            self._offences[name] += 1
            self._barred[name] = time.monotonic() + seconds
            self._say(f"{reason}\nringrun: " * bool(reason) + f"{name} is left out for {seconds:g} s.")

    def blacklisted(self) -> list[str]:
        return list(filter(self._is_barred, self._listed))

    def release_unlisted(self, in_use: Iterable[Link]) -> None:
        for name in self._ready.keys() - self._listed.keys() - {link.host.name for link in in_use}:
            self._keep(asyncio.create_task(self._close(self._ready.pop(name))))

    def _is_barred(self, name: str) -> bool:
        return self._barred.get(name, 0) > time.monotonic()

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _discover(self) -> None:
        if script := self._terms.script:
            found = await discover(script, self._terms.slots, self._plan.start_timeout)
            by_name = {host.name: host for host in found}
            # Hosts keep their places, whatever order the script prints them in.
            self._listed = {name: by_name[name] for name in (*self._listed, *by_name) if name in by_name}

    async def _watch(self) -> None:
        complaint = ""
        while True:
            await asyncio.sleep(min(_LOOK_SECONDS, self._terms.cooldown[0]))
            try:
                await self._discover()
                complaint = ""
            except LaunchError as error:  # A hiccup of the cloud's API is no reason to give up hosts.
                if complaint != (complaint := str(error)):
                    self._say(f"{complaint}\nringrun: the hosts stay as they were.")
            self._reach_out()
            self.changed.set()

    def _reach_out(self) -> None:
        for name, host in self._listed.items():
            if name not in self._ready and name not in self._joining and not self._is_barred(name):
                self._joining.add(name)
                self._keep(asyncio.create_task(self._join(host)))

    async def _join(self, host: Host) -> None:
        route, link = self._plan.route(host), None
        try:
            link = await remote.connect(host, route, forwarded(self._plan, route))
            self._open.append(link)
            link.listeners[NO_JOB] = self._hear
            try:
                await asyncio.wait_for(link.ready(), self._plan.start_timeout)
            except asyncio.TimeoutError:
                raise LaunchError(unanswered(host, route[0], self._plan.start_timeout)) from None
            check_same_mpi([*self.links[:1], link])
        except LaunchError as error:
            self.blacklist(host.name, str(error))
            if link:
                await self._close(link)
        else:
            link.send("keep", state_dir=self._terms.state_dir)
            link.expect_pulse(self._terms.silence)
            self._ready[host.name] = link
            link.lost.add_done_callback(lambda _: self._lose(link))
            self.changed.set()
        finally:
            self._joining.remove(host.name)

    def _lose(self, link: Link) -> None:
        if self._ready.get(link.host.name) is link and self._tasks:
            del self._ready[link.host.name]
            self.blacklist(link.host.name, str(link.lost.result()))
            self._keep(asyncio.create_task(self._close(link)))

    async def _close(self, link: Link) -> None:
        await link.close(patience=0 if link.lost.done() else 5)
        self._open.remove(link)

    async def _hear(self, link: Link, message: Message) -> None:
        if message["kind"] == "committed":
            self.last_commit = max(self.last_commit, message["number"])
        elif message["kind"] == "note":
            self._say(f"{link.host.name}: {message['text']}")
