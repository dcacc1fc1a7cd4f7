"""The elastic loop: place the ranks, run them, see why they ended, and start them again."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import time
from collections.abc import Sequence
from dataclasses import replace

from ringreduce.elastic.disk import StateFolder
from ringreduce.elastic.vault import REGROUP_STATUS
from ringreduce.errors import RingreduceError
from ringreduce.launcher.elastic import holdings
from ringreduce.launcher.elastic.pool import Pool
from ringreduce.launcher.elastic.retries import LastWords, Retries
from ringreduce.launcher.elastic.terms import Terms
from ringreduce.launcher.failure import USAGE, LaunchError
from ringreduce.launcher.job import Site
from ringreduce.launcher.launch import Launch
from ringreduce.launcher.link import Link
from ringreduce.launcher.plan import Plan

_INCURABLE = (126, 127)  # The command cannot be run.


def launch(plan: Plan, terms: Terms) -> int:
    if terms.state_dir:
        try:
            with contextlib.suppress(OSError):  # The folder may be one that only the hosts have.
                StateFolder(terms.state_dir).claim()
        except RingreduceError as error:
            raise LaunchError(f"cannot use --state-dir: {error}", USAGE) from None
    return asyncio.run(ElasticLaunch(plan, terms).run())


def _size(sites: Sequence[Site]) -> int:
    return sum(site.ranks for site in sites)


class ElasticLaunch(Launch):
    def __init__(self, plan: Plan, terms: Terms) -> None:
        super().__init__(plan, {})
        self._terms = terms
        self._retries = Retries()
        self._launches = 0
        self._regrouping = False
        self._writer: Link | None = None

    async def _start_and_run(self) -> None:
        self._pool = Pool(self._plan, self._terms, self._links, self._console.say)
        try:
            await self._pool.open()
            while not await self._try_once():
                pass
        finally:
            self._job, self._ending = None, True
            await self._pool.close()
            await self._save()

    def _interrupt(self, number: signal.Signals) -> None:
        if self._writer:  # At once: SIGKILL may follow before the ranks have gone.
            self._writer.send("keeper", task="save", arguments={})
        super()._interrupt(number)

    async def _try_once(self) -> bool:
        """Whether the job is done. Raises if it cannot go on."""
        sites, words = await self._await_hosts(), LastWords(self._console)
        try:
            await self._prepare(sites)
            await self._run_ranks(sites, words)
        except LaunchError as failure:
            self._job = None
            if self._interruption:
                raise self._interruption from None
            await self._consider(failure, sites, words)
            return False
        return True

    async def _await_hosts(self) -> list[Site]:
        terms, deadline, told = self._terms, time.monotonic() + self._terms.timeout, False
        while _size(sites := self._pool.placement()) < terms.least:
            lack = f"{terms.least} slots are needed (--min-np), and the hosts have {_size(sites)}"
            if barred := self._pool.blacklisted():
                lack += f" without {', '.join(barred)}"
            if not self._launches and not terms.script:  # More likely a mistake than an outage.
                raise LaunchError(f"{lack}.")
            if (left := deadline - time.monotonic()) <= 0:
                raise LaunchError(f"{lack}. No more came within {terms.timeout:g} s (--elastic-timeout).")
            if not told:
                self._console.say(f"{lack}. Waiting up to {terms.timeout:g} s for more.")
                told = True
            await self._pool.wait(left)
        return sites

    async def _survey(self) -> holdings.Holdings:
        return await holdings.survey(self._pool.links, self._plan.start_timeout)

    async def _prepare(self, sites: Sequence[Site]) -> None:
        """See to it that the ranks will find the newest commit."""
        pool, state_dir, users = self._pool, self._terms.state_dir, [site.link for site in sites]
        held = await self._survey()
        number = max((header.number for header in held.values()), default=0)
        if state_dir and (not number or number < pool.last_commit):  # A spare host may have an old one.
            await holdings.load_from_disk(pool.links, state_dir, number, self._console.say)
            held = await self._survey()
        commit = holdings.newest(held)
        if pool.last_commit and not commit:
            cure = (
                "Put --state-dir where all hosts see it." if state_dir else "--state-dir guards against it."
            )
            raise LaunchError(f"the commits were lost with the hosts that held them. {cure}", USAGE)
        self._retries.reached(commit)
        await holdings.hand_over(held, users)
        pool.release_unlisted(users)
        self._writer, self._regrouping = users[0] if state_dir else None, False
        for link in pool.links:
            link.send("keeper", task="begin", arguments={"writes": link is self._writer})
        if self._launches:
            where = ", ".join(f"{site.link.host.name}:{site.ranks}" for site in sites)
            start = f"commit {commit.number}" if commit else "the beginning"
            self._console.say(f"starting again on {where}, from {start}.")

    async def _run_ranks(self, sites: list[Site], words: LastWords) -> None:
        if folder := self._plan.call_folder:
            for outcome in folder.glob("outcome.*"):
                outcome.unlink()
            (folder / "size").write_text(str(_size(sites)))
        sites = await self._connected(sites)
        self._launches += 1
        watching = asyncio.create_task(self._regroup_when_due(sites))
        try:
            await self._run_job(sites, replace(self._order(), relaunches=True), words)
        finally:
            watching.cancel()

    async def _regroup_when_due(self, sites: Sequence[Site]) -> None:
        while True:
            await self._pool.wait(self._terms.timeout)
            room = self._pool.room()
            shrunk = any(room.get(site.link, 0) < site.ranks for site in sites)
            may_grow = self._launches <= self._terms.reset_limit
            if shrunk or (may_grow and await self._can_grow(sites)):
                break
        if not any(site.link.lost.done() for site in sites):
            self._regrouping = True
            self._console.say("the hosts have changed. The ranks will stop at their next commit.")
            for site in sites:
                site.link.send("keeper", task="regroup", arguments={})

    async def _can_grow(self, sites: Sequence[Site]) -> bool:
        """The network is tested first, so that a host which is still cut off disturbs nothing."""
        if _size(wanted := self._pool.placement()) <= _size(sites):
            return False
        try:
            await self._connected(wanted)
        except LaunchError as failure:
            new = {site.link.host.name for site in wanted} - {site.link.host.name for site in sites}
            for name in new.intersection(failure.hosts) or new:
                self._pool.blacklist(name, str(failure))
            return False
        return True

    async def _consider(self, failure: LaunchError, sites: Sequence[Site], words: LastWords) -> None:
        """Raise unless another launch is worth it."""
        if not (self._regrouping and failure.status == REGROUP_STATUS):
            self._retries.reached(holdings.newest(await self._survey()))
            if not any(site.link.lost.done() for site in sites):  # Else the pool has dealt with the cause.
                self._deal_with(failure, words)
        if self._launches > self._terms.reset_limit:
            raise LaunchError(
                f"{'the hosts have changed.' if failure.status == REGROUP_STATUS else failure}\nringrun: the "
                f"job ends, having used up --reset-limit {self._terms.reset_limit}.",
                failure.status,
            )

    def _deal_with(self, failure: LaunchError, words: LastWords) -> None:
        if failure.symptom == "unreachable":
            for name in failure.hosts:
                self._pool.blacklist(name, str(failure))
            return
        ran = failure.rank is not None
        if not self._launches or (not ran and failure.status in (USAGE, *_INCURABLE)):
            raise failure
        if times := self._retries.count(failure):
            raise LaunchError(
                f"{failure}\nringrun: that has happened {times} times with no progress in between, so the "
                f"job ends.{words.traceback(failure.rank)}",
                failure.status,
            )
        self._console.say(str(failure))
        for name in self._retries.suspects():
            others = sum(slots for link, slots in self._pool.room().items() if link.host.name != name)
            if others >= self._terms.least:
                self._pool.blacklist(name)

    async def _save(self) -> None:
        if self._terms.state_dir and self._launches:
            for link, commit in sorted(
                (await self._survey()).items(), key=lambda p: p[0] is not self._writer
            ):
                with contextlib.suppress(LaunchError):
                    if await holdings.ask_keeper(link, "save"):
                        self._console.say(f"commit {commit.number} is saved in {self._terms.state_dir}.")
                        return
