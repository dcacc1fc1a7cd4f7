"""What one process set's tuning tells the user. Its first rank speaks for it."""

from __future__ import annotations

import contextlib
import csv
import logging
import sys
from collections.abc import Sequence
from datetime import datetime

from ringreduce import settings
from ringreduce.coordinator.autotune.search import DEFAULT, Verdict
from ringreduce.errors import RingreduceError, name_ranks
from ringreduce.transports.group import Group

log = logging.getLogger(__name__)

_COLUMNS = ("time", "ranks", "setting", "value", "work", "warmup", "seconds")


class Journal:
    def __init__(self, group: Group, chosen: settings.Settings) -> None:
        """Collective."""
        self.settings = chosen
        self.large_transfers = 0  # How many have been part of an experiment.
        self._speaks, self._job_rank = group.rank == 0, group.job_rank
        self._ranks = name_ranks(group.ranks)
        self._path = chosen.autotune_log if self._speaks else ""
        self._pins: dict[str, object] = {}
        problem = group.allgather_bytes(self._append(None).encode(errors="replace"))[0].decode()
        if problem and group.ranks[0] == 0:  # In init(). Another set's first rank may lack the folder.
            raise RingreduceError(f"init: {problem} Give --autotune-log-file another path.")
        self._do_without(problem)

    def measured(self, setting: str, value: object, work: str, warmup: bool, seconds: float) -> None:
        if self._speaks:
            log.info("autotune: %s with %s %s took %.6g s", work, setting, value, seconds)
            now = datetime.now().isoformat(timespec="milliseconds")
            row = now, self._ranks, setting, value, work, int(warmup), f"{seconds:.6g}"
            self._do_without(self._append(row))

    def decided(self, setting: str, values: Sequence[object], verdict: Verdict, timed: str) -> None:
        shown = [settings.spell(value) if value else "automatic" for value in values]
        if verdict.winner == DEFAULT:
            self.say(f"{setting} stays {shown[DEFAULT]}: not clearly beaten by {', '.join(shown[1:])}.")
        else:
            self._pins[setting] = values[verdict.winner]
            self.say(
                f"{setting} is now {shown[verdict.winner]}: {timed} take {verdict.gain:.0%} less time "
                f"than with {shown[DEFAULT]}."
            )

    def conclude(self, text: str) -> None:
        pins = {name: settings.spell(value) for name, value in self._pins.items()}
        flags = " ".join(f"{settings.DECLARATIONS[name].flag} {value}" for name, value in pins.items())
        variables = " ".join(f"{settings.variable(name)}={value}" for name, value in pins.items())
        advice = f"In place of --autotune, pass `{flags}` or set `{variables}`."
        self.say(f"{text} {advice if pins else 'No setting has changed, so there is nothing to pin.'}")

    def cut_short(self, setting: str, taken: int, needed: int, work: str) -> None:
        self.conclude(
            f"the job ended before {setting} was tuned, with {taken} of {needed} samples of "
            f"{self.settings.autotune_steps_per_sample} {work}. Run it for longer, or lower "
            "--autotune-steps-per-sample."
        )

    def say(self, text: str) -> None:
        """It is what the user has asked for, so it shows at every log level."""
        if self._speaks:
            with contextlib.suppress(OSError, ValueError):  # A closed stream must not fail a transfer.
                print(f"ringreduce autotune, {self._ranks}: {text}\n", end="", file=sys.stderr, flush=True)

    def _append(self, row: Sequence[object] | None) -> str:
        """The problem, if there is one. Process sets and restarts share the file, so it only grows."""
        if self._path:
            try:
                with open(self._path, "a", newline="", encoding="utf-8") as file:
                    writer = csv.writer(file, lineterminator="\n")
                    if file.tell() == 0 if file.seekable() else row is None:
                        writer.writerow(_COLUMNS)
                    if row:
                        writer.writerow(row)
            except OSError as error:
                return f"rank {self._job_rank} cannot write the autotune log {self._path}: {error.strerror}."
        return ""

    def _do_without(self, problem: str) -> None:
        if problem and self._speaks:
            log.warning("%s Tuning goes on without it.", problem)
            self._path = ""
