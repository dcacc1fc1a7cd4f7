"""Why a job did not start, or did not end well."""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Iterable

from ringreduce.errors import RingreduceError, name_signal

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
    return f"was killed by {name_signal(-code)}" + (" (out of memory?)" if -code == signal.SIGKILL else "")


def shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code


def cannot_run(program: str, host: str, number: int, shebang: str | None) -> LaunchError:
    if shebang and number == errno.ENOENT:
        return LaunchError(
            f"cannot run {program!r} on {host}: the interpreter in its first line, {shebang!r}, does not "
            "exist. Correct that line, or put the interpreter in front of the command.",
            126,
        )
    hint = f" Did you mean `python {program}`?" if program.endswith(".py") else ""
    reason = "command not found" if number == errno.ENOENT else os.strerror(number)
    return LaunchError(
        f"cannot run {program!r} on {host}: {reason}.{hint}", 127 if number == errno.ENOENT else 126
    )
