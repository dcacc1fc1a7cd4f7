"""Why a job did not start, or did not end well."""

from __future__ import annotations

import signal

from ringreduce.errors import RingreduceError

USAGE = 2


class LaunchError(RingreduceError):
    """ringrun prints the message, without a traceback, and exits with `status`."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def describe_exit(code: int) -> str:
    """`code` is as in subprocess: negative for a signal."""
    if code >= 0:
        return f"exited with status {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}" + (" (out of memory?)" if -code == signal.SIGKILL else "")


def shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code
