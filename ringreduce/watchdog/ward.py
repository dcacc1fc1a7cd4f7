"""One rank, as its host's warden sees it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable
from pathlib import Path

from ringreduce.watchdog import plan, stacks
from ringreduce.watchdog.network import BROKEN, Line
from ringreduce.watchdog.plan import Message, Timing

GIL_PATIENCE = 1.0  # Seconds in which a rank beats but does not answer, before its GIL counts as held.
_NOTICEABLE_TICKS = 5  # Of CPU time, in hundredths of a second. Waiting for the GIL takes less.


class Ward:
    def __init__(self, rank: int, pid: int, timing: Timing, tell: Callable[[Message], None]) -> None:
        self.rank, self._pid, self._timing = rank, pid, timing
        self._tell_judge = tell
        self.verdict_file: str | None = None
        self.gone = False
        self.raised = False
        self.doomed = False  # It has failed for another rank's sake, and has nothing left to save.
        self._exiting = False
        self._talk: Line | None = None
        self._pulse: Line | None = None
        self._said_all = asyncio.Event()
        self._silent_for = 0.0
        self._question: int | None = None  # The one that it has yet to answer.
        self._unanswered_for = 0.0
        self._glimpse: list[str] | None = None  # Its stacks, if it has got as far as that.
        self._answering = False  # Perhaps an earlier question, with the source on a slow disk.
        self._cpu_when_asked: dict[str, int] = {}

    async def hear_talk(self, line: Line) -> None:
        self._talk = line
        async for message in line.messages():
            self._answering = message["kind"] == "glimpse" or (
                self._answering and message["kind"] != "answer"
            )
            if message["kind"] == "glimpse":
                if message["question"] == self._question:
                    self._glimpse = message["stack"]
                continue
            if message["kind"] == "detached":
                self.gone = True
            elif message["kind"] == "exiting":
                self._exiting = True
            elif message["kind"] == "raised":
                self.raised, self.doomed = True, message["blames"] is not None
            elif message["kind"] == "answer" and message["question"] == self._question:
                self._question = None
            self._tell(message)
        self._said_all.set()

    async def hear_pulse(self, line: Line) -> None:
        self._pulse = line
        self._tell({"kind": "awake"})
        dump = bytearray()
        with contextlib.suppress(*BROKEN):
            while True:
                (byte,) = await line.reader.readexactly(1)
                if byte == plan.BEAT:
                    self._beat()
                elif byte == plan.CURIOUS:
                    self._tell({"kind": "curious"})
                elif byte == plan.STATUS:
                    self._exiting = True
                    self._tell({"kind": "status", "code": (await line.reader.readexactly(1))[0]})
                elif byte == plan.DUMPED:
                    self._answer_for_it(stacks.from_dump(dump.decode(errors="replace")), holds_gil=True)
                    dump.clear()
                else:
                    dump.append(byte)
        code = self._exit_code()
        with contextlib.suppress(asyncio.TimeoutError):  # Its last words come first.
            await asyncio.wait_for(self._said_all.wait(), 0.1)
        self._vanish(code)

    def tick(self, elapsed: float) -> None:
        if self._pulse is None:
            if not os.path.exists(f"/proc/{self._pid}"):
                self._vanish(None)
        elif not self.gone:
            if self._silent_for <= self._timing.quiet < self._silent_for + elapsed:
                self._tell({"kind": "quiet"})
            self._silent_for += elapsed

    def pass_on(self, order: Message) -> None:
        if self._talk and not self._exiting and self._silent_for <= self._timing.quiet:
            # One that holds its GIL for long must not find a pile of old questions.
            if order["kind"] != "ask" or self._talk.writer.transport.get_write_buffer_size() == 0:
                self._talk.send(order)
            if order["kind"] == "ask":
                self._question, self._unanswered_for = order["question"] if order["stacks"] else None, 0.0
                self._glimpse, self._cpu_when_asked = None, self._cpu_ticks() if order["stacks"] else {}

    def catches_sigterm(self) -> bool:
        caught = self._read("status").partition("SigCgt:")[2].split()
        return bool(caught and int(caught[0], 16) >> signal.SIGTERM - 1 & 1)

    def order_exit(self) -> None:
        if self._pulse and not self.gone:
            self._pulse.write(plan.EXIT)
            self.signal(signal.SIGCONT)

    def signal(self, number: int) -> None:
        if not self.gone:
            with contextlib.suppress(OSError):
                os.kill(self._pid, number)

    def _tell(self, message: Message) -> None:
        self._tell_judge({**message, "rank": self.rank})

    def _beat(self) -> None:
        if self._silent_for > self._timing.quiet:
            self._tell({"kind": "awake"})
        self._silent_for = 0.0
        if self._question is not None and self._pulse and not self._exiting:
            before, self._unanswered_for = self._unanswered_for, self._unanswered_for + self._timing.tick
            if self._glimpse is not None and self._unanswered_for > GIL_PATIENCE:
                self._answer_for_it(self._glimpse, holds_gil=False)
            elif before <= GIL_PATIENCE < self._unanswered_for and not self._frames_may_move():
                self._pulse.write(plan.DUMP)  # It reads frames without the GIL, and fails if they move.

    def _frames_may_move(self) -> bool:
        """Silence may also mean that several threads are busy, and the watchdog's has not had its turn."""
        used = [ticks - self._cpu_when_asked.get(task, 0) for task, ticks in self._cpu_ticks().items()]
        return self._answering or (sum(used) >= _NOTICEABLE_TICKS and max(used) < sum(used) / 2)

    def _cpu_ticks(self) -> dict[str, int]:
        """Of each thread."""
        with contextlib.suppress(OSError):
            tasks = os.listdir(f"/proc/{self._pid}/task")
            return {task: sum(map(int, self._stat(f"task/{task}/stat")[11:13])) for task in tasks}
        return {}

    def _answer_for_it(self, stack: list[str], holds_gil: bool) -> None:
        if self._question is not None:
            self._tell({"kind": "answer", "question": self._question, "holds_gil": holds_gil, "stack": stack})
            self._question = None

    def _vanish(self, code: int | None) -> None:
        if not self.gone:
            self.gone = True
            self._tell({"kind": "gone", "code": code})

    def _exit_code(self) -> int | None:
        """As in subprocess. It can be read only until the rank's parent has collected it."""
        fields = self._stat("stat")
        status = int(fields[49]) if len(fields) > 49 else 0
        with contextlib.suppress(ValueError):
            return os.waitstatus_to_exitcode(status) or None
        return None

    def _stat(self, name: str) -> list[str]:
        """The fields after the command's name."""
        return self._read(name).rpartition(")")[2].split()

    def _read(self, name: str) -> str:
        try:
            return Path(f"/proc/{self._pid}/{name}").read_text(errors="replace")
        except OSError:
            return ""
