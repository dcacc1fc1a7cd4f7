"""What the doctor says, and how it says the same thing about many hosts once."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ringreduce.errors import by_value, name_hosts, printable


class Level(str, enum.Enum):
    OK = "ok"
    WARNING = "warning"  # Jobs run, but slower than they could, or only some kinds of them.
    ERROR = "error"


@dataclass(frozen=True)
class Finding:
    level: Level
    topic: str
    text: str
    cure: str = ""
    hosts: tuple[str, ...] = ()  # Empty if it is about the job.


def fine(topic: str, text: str) -> Finding:
    return Finding(Level.OK, topic, text)


def warning(topic: str, text: str, cure: str) -> Finding:
    return Finding(Level.WARNING, topic, text, cure)


def error(topic: str, text: str, cure: str) -> Finding:
    return Finding(Level.ERROR, topic, text, cure)


def merged(said: Iterable[tuple[str, Finding]]) -> list[Finding]:
    """Each finding once, with all the hosts that it came from."""
    return [replace(finding, hosts=tuple(names)) for finding, names in by_value(said).items()]


def lines(findings: list[Finding], hosts: int) -> Iterator[str]:
    width = max(len(finding.topic) for finding in findings)
    for finding in findings:
        where = f"{name_hosts(finding.hosts)}: " if 0 < len(finding.hosts) < hosts else ""
        first, *others = (where + finding.text).splitlines()
        yield f"{finding.level.value:7}  {finding.topic:{width}}  {printable(first)}"
        for line in others + [f"Cure: {finding.cure}"] * bool(finding.cure):
            yield f"{'':7}  {'':{width}}  {printable(line)}"
    counts = {level: sum(finding.level is level for finding in findings) for level in Level}
    said = [
        f"{counts[each]} {each.value}{'s' * (counts[each] != 1)}" for each in (Level.ERROR, Level.WARNING)
    ]
    yield f"{' and '.join(said)}."
