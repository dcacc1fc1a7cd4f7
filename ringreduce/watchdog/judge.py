"""Decides what to report, and when to end the job. It knows no sockets and no processes.

Ranks speak up only when a wait lasts, so a healthy job of any size sends it nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable, Collection, Sequence

from ringreduce.watchdog import reports
from ringreduce.watchdog.analysis import Survey
from ringreduce.watchdog.plan import Message, Timing
from ringreduce.watchdog.records import Record

_PATIENCE = 3.0  # Seconds for answers. One from a rank that holds its GIL takes half of that.
# After a death, the pauses before each look at who was waiting. The launcher is about to end them.
_INQUEST = (0.05, 0.15, 0.3)
_INQUEST_PATIENCE = 0.2
_ECHO = 1.0  # Seconds in which further SIGURGs count as the same one.


class Judge:
    def __init__(
        self,
        hosts: Sequence[tuple[str, list[int]]],
        timing: Timing,
        order: Callable[[Message], None],
        report: Callable[[str], object],
        abrupt: bool = False,
    ) -> None:
        self._hosts, self._timing, self._order, self._report = hosts, timing, order, report
        homes = {rank: name for name, ranks in hosts for rank in ranks}
        self._records = [Record(homes[rank]) for rank in range(len(homes))]
        self._now = 0.0
        self._in_session = self._adjourned = False
        self._stirred = asyncio.Event()
        self._abrupt = abrupt
        self._failure = False
        self._first_to_fail: list[int] = []
        self._curious = False
        self._shown_at = -math.inf
        self._question = 0
        self._answers: dict[int, Message] = {}
        self._awaited: set[int] = set()
        self._examined: set[tuple[int, int]] = set()  # Ranks and episodes: stuck, but not deadlocked.
        self._warned_at = self._warn_again_at = -math.inf

    def hear(self, message: Message) -> None:
        rank, kind = message["rank"], message["kind"]
        record = self._records[rank]
        record.update(message, self._now)
        if kind == "answer" and message["question"] == self._question:
            self._answers[rank] = message
        if rank in self._awaited and (rank in self._answers or not record.can_answer):
            self._awaited.remove(rank)
            if not self._awaited:
                self._stirred.set()
        if kind == "curious" and asyncio.get_running_loop().time() > self._shown_at + _ECHO:
            self._curious = True
            self._stirred.set()
        if record.failed or record.blames is not None:
            self._failure = True
            self._first_to_fail = self._first_to_fail or [rank] * record.failed
            self._stirred.set()

    def hear_of_host(self, host: int, news: str) -> None:
        """Its warden is "unreachable" or "reachable" again; or has "closed" its line, or is "lost"."""
        for rank in self._hosts[host][1]:
            record = self._records[rank]
            record.unreachable_since = self._now if news == "unreachable" else None
            if news in ("closed", "lost"):
                record.quiet_since, record.waits, record.stuck_since = None, [], None
                record.lost, record.watched = news == "lost" and not record.gone, False

    def tick(self, elapsed: float) -> None:
        if any(record.running for record in self._records):  # Or else the whole job is suspended.
            self._now += elapsed
        self._stirred.set()

    def is_busy(self) -> bool:
        """Whether a report is due, for the sake of ranks that are still there."""
        return self._in_session and self._failure and not self._adjourned and self._has_victims()

    def adjourn(self) -> None:
        self._adjourned = True

    async def run(self) -> None:
        if self._in_session:
            return
        self._in_session = True
        while not self._adjourned:
            self._stirred.clear()
            if self._failure:
                await self._hold_inquest()
                self._order({"kind": "heard"})
            elif self._curious:
                await self._show()
            else:
                await self._check_silence()
                await self._check_departures()
                await self._check_deadlock()
                await self._check_stall()
            if not self._failure and not self._curious:
                await self._stirred.wait()

    def _ranks(self, condition: Callable[[Record], object]) -> list[int]:
        return [rank for rank, record in enumerate(self._records) if condition(record)]

    def _survivors(self) -> list[int]:
        return self._ranks(lambda record: record.watched and not record.gone and not record.failed)

    def _has_victims(self) -> bool:
        killed = self._ranks(lambda record: record.gone and not record.raised and not record.between_jobs)
        return bool(self._survivors() or (self._abrupt and len(killed) > 1))

    def _longest_wait(self) -> tuple[list[int], float]:
        waiting = self._ranks(lambda record: record.waits and record.running)
        return waiting, max((self._now - self._records[rank].waiting_since for rank in waiting), default=0.0)

    async def _survey(self, stacks: bool, patience: float = _PATIENCE) -> Survey:
        keys: dict[str, set[str]] = {}
        for record in self._records:
            for wait in record.waits:
                keys.setdefault(wait.group, set()).add(wait.key)
        self._question += 1
        self._answers, self._awaited = {}, set(self._ranks(lambda record: record.can_answer))
        wanted = {group: sorted(each) for group, each in keys.items()}
        self._order({"kind": "ask", "question": self._question, "keys": wanted, "stacks": stacks})
        loop, failure = asyncio.get_running_loop(), self._failure
        deadline = loop.time() + patience
        while self._awaited and self._failure == failure and loop.time() < deadline:
            self._stirred.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stirred.wait(), deadline - loop.time())
        return Survey(self._records, self._answers)

    def _end(self, cause: str, culprits: Collection[int], report: str) -> None:
        if not self._adjourned and (cause == "died" or not self._failure):
            self._adjourned = True
            self._report(report)
            self._order({"kind": "end", "cause": cause, "ranks": sorted(culprits)})

    async def _hold_inquest(self) -> None:
        culprits = self._first_to_fail if self._abrupt else []
        for pause in _INQUEST:
            await asyncio.sleep(pause)
            # Later deaths are the launcher's doing.
            blamed = {record.blames for record in self._records if record.blames is not None}
            culprits = culprits or self._ranks(lambda record: record.failed) or sorted(blamed)
            if not self._has_victims():
                self._adjourned = True
                return
            at_work = any(not self._records[rank].exiting for rank in self._survivors())
            survey = await self._survey(stacks=False, patience=_INQUEST_PATIENCE)
            waiting = [rank for rank in self._survivors() if survey.waits(rank, stranded=True)]
            leaving = (self._records[rank] for rank in culprits)
            if (waiting or not self._survivors()) and all(
                each.failed or each.code is not None for each in leaving
            ):
                break
        # The launcher says all there is to say of an exit that keeps nobody waiting.
        sudden = any(self._records[rank].ended_suddenly for rank in culprits)
        needed = waiting or self._abrupt or (sudden and at_work)
        self._end("died", culprits, reports.death(survey, culprits) if needed else "")

    async def _show(self) -> None:
        self._shown_at = asyncio.get_running_loop().time()
        survey = await self._survey(stacks=True)
        self._curious = False
        self._report(reports.overview(survey, self._now))

    async def _check_silence(self) -> None:
        limit = self._now - self._timing.silence
        silent = self._ranks(lambda record: record.silent_since is not None and record.silent_since <= limit)
        if self._longest_wait()[1] >= self._timing.silence:
            silent += self._ranks(lambda record: record.lost)
        if not silent or not any(record.running for record in self._records):
            return
        # Those that fell silent a moment later have the same cause.
        limit += self._timing.quiet
        silent += self._ranks(lambda record: record.silent_since is not None and record.silent_since <= limit)
        culprits = set(silent)
        survey = await self._survey(stacks=False, patience=1.0)
        report = reports.silence(survey, culprits, self._timing.silence)
        cut_off = [ranks for _, ranks in self._hosts if self._records[ranks[0]].unreachable_since is not None]
        if len(cut_off) == len(self._hosts) - 1 > 1:  # It is this host that has lost its link.
            culprits = set(range(len(self._records))).difference(*cut_off)
        self._end("frozen", culprits, report)

    async def _check_departures(self) -> None:
        """A process set tells its members of a rank that leaves. These two waits have no set yet."""
        for rank, record in enumerate(self._records):
            for wait in record.waits:
                if " pair " in wait.group:
                    peer = sum(wait.ranks) - rank
                    if self._records[peer].has_left(wait):
                        generation = self._records[peer].generation
                        self._order({"kind": "departed", "to": rank, "peer": peer, "generation": generation})
        if any(wait.key == "init" for record in self._records for wait in record.waits) and (
            exited := self._ranks(lambda record: record.exiting)
        ):
            self._end("died", exited, reports.death(await self._survey(stacks=False), exited))

    async def _check_deadlock(self) -> None:
        limit = self._now - self._timing.deadlock
        stuck = self._ranks(lambda record: record.stuck_since is not None and record.stuck_since <= limit)
        suspects = {(rank, self._records[rank].episode) for rank in stuck if self._records[rank].running}
        if len(suspects) < 2 or suspects <= self._examined:
            return
        survey = await self._survey(stacks=False, patience=1.0)
        if survey.answers.keys() >= {rank for rank, _ in suspects}:
            self._examined = suspects
        unchanged = {rank for rank, episode in suspects if self._records[rank].episode == episode}
        if caught := survey.deadlocked(unchanged):
            # Those that came a moment later belong in the report too.
            caught |= survey.deadlocked(set(self._ranks(lambda record: record.stuck_since is not None)))
            self._end("deadlock", caught, reports.deadlock(survey, caught))

    async def _check_stall(self) -> None:
        timing, (waiting, age) = self._timing, self._longest_wait()
        is_new = self._now - age > self._warned_at
        warns = age >= timing.warning and (is_new or self._now >= self._warn_again_at)
        if self._adjourned or not (warns or age >= timing.shutdown):
            return
        self._warned_at, self._warn_again_at = self._now, self._now + age
        survey = await self._survey(stacks=True)
        waiting, latest = self._longest_wait()
        if latest < age or self._failure:  # It has come meanwhile.
            return
        culprits = survey.culprits(waiting)
        report = reports.stall(survey, waiting, culprits, age, timing.shutdown, self._now)
        if age >= timing.shutdown:
            self._end("stall", culprits, report)
        elif is_new or any(self._records[rank].silent_since is None for rank in culprits):
            self._report(report)  # Silence is reported once, and then has a deadline of its own.
