"""Why a job did not start, or did not end well."""

from __future__ import annotations

import signal
from collections.abc import Iterable

from ringreduce.errors import RingreduceError

USAGE = 2


class LaunchError(RingreduceError):
    """ringrun prints the message, without a traceback, and exits with `status`.

    The rest is for an elastic job, which asks where it went wrong and whether it has seen that before.
    """

    def __init__(
        self,
        message: str,
        status: int = 1,
        *,
        symptom: str = "",
        hosts: Iterable[str] = (),
        rank: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.symptom, self.hosts, self.rank = status, symptom, tuple(hosts), rank


def describe_exit(code: int) -> str:
    """`code` is as in subprocess: negative for a signal."""
    if code >= 0:
        return f"exited with status {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}" + (" (out of memory?)" if -code == signal.SIGKILL else "")


def shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code
