"""What an exception that ends a rank has to say."""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
import traceback
from typing import NoReturn

from ringreduce.watchdog import stacks

_LONGEST_SUMMARY = 1200

_exit_status: int | None = None


class _Witness:
    """Rides on a SystemExit. Python tells nobody the status before it has waited for the other threads."""

    def __init__(self, code: object) -> None:
        self._status = 0 if code is None else code & 0xFF if isinstance(code, int) else 1
        self._here = sys._getframe  # It may outlive the modules.

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # A copy of the exception has none.

    def __del__(self) -> None:
        global _exit_status
        # One that was caught is dropped by running code, and the one that ends the script by Python itself.
        if self._here().f_back is None and _exit_status is None:
            _exit_status = self._status


def follow_exits() -> None:
    plain = sys.exit

    @functools.wraps(plain)
    def exit(status: str | int | None = None, /) -> NoReturn:
        try:
            plain(status)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                vars(error)["ringreduce_witness"] = _Witness(error.code)
            raise

    sys.exit = exit


def exit_status() -> int | None:
    """That of the sys.exit() that has ended the script, if it was looked up after follow_exits()."""
    return _exit_status


def of_script() -> BaseException | None:
    """The one that has ended the script. Test runners and debuggers put others in the same place."""
    if trace := getattr(sys, "last_traceback", None):
        frame = trace.tb_frame
        if frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main"):
            return sys.last_value
    return None


def summary(error: BaseException) -> str:
    """TensorFlow and DataLoader put a stack first and the cause last, so the middle is what goes."""
    text, half = _text(error), _LONGEST_SUMMARY // 2
    return text if len(text) <= _LONGEST_SUMMARY else f"{text[:half]} [...] {text[-half:]}"


def place(error: BaseException) -> str:
    """The innermost line that is not ours."""
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [each for each in frames if not each.filename.startswith(stacks.PACKAGE)] or frames
    return f"{os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""


def departed_rank(error: BaseException) -> int | None:
    """The rank whose leaving caused it. By its words: TensorFlow keeps no more of a PeerLeftError."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        if match := re.search(r"cannot complete, because rank (\d+) has exited", _text(cause)):
            return int(match[1])
        seen.add(id(cause))
        cause = cause.__cause__
    return None


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()
