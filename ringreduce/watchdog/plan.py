"""What the ranks and the wardens of one job agree on, and how they talk."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

Message = dict[str, Any]

SECRET_BYTES = 32
LONGEST_MESSAGE = 1 << 26
VERDICT_VARIABLE = "RINGRUN_VERDICT"

# The bytes of csrc/pulse.h.
BEAT, CURIOUS, DUMPED, STATUS = 1, 2, 3, 4
DUMP, EXIT = b"d", b"x"

# After one rank's failure the launcher gets this long to end the job, with that rank's own status.
AFTERMATH_SECONDS = 2.0


class Timing(NamedTuple):
    """In seconds, and infinite for never."""

    warning: float
    deadlock: float
    shutdown: float
    silence: float
    connect: float

    @property
    def tick(self) -> float:
        """How often ranks and wardens look around and give a sign of life."""
        return max(0.02, min(0.5, self.deadlock / 2, self.shutdown / 4, self.silence / 8))

    @property
    def quiet(self) -> float:
        """A longer pause between signs of life is noted."""
        return 3 * self.tick


class Plan(NamedTuple):
    """A warden's orders. Host 0 has the judge."""

    secret: str
    timing: Timing
    abrupt: bool  # At a rank's death the launcher kills all others at once, and does not say which it was.
    hosts: list[tuple[str, list[int]]]  # Each one's name and ranks.
    host: int
    pids: list[int]  # Of this host's ranks.
    judge_addresses: list[str]  # Best first.
    judge_port: int
    local_listener: int  # Descriptors.
    network_listener: int | None

    @classmethod
    def decode(cls, text: bytes) -> Plan:
        secret, timing, *rest = json.loads(text)
        return cls(secret, Timing(*timing), *rest)


class Wait(NamedTuple):
    """An operation that keeps a rank waiting."""

    label: str
    call_site: str
    members: list[tuple[int, int]]  # Of its process set, as ranges.
    group: str  # Stands for the process set, alike on every rank.
    key: str  # Stands for the operation within it.

    @property
    def ranks(self) -> list[int]:
        return [rank for start, stop in self.members for rank in range(start, stop)]


def encode(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"
