"""Python stacks as lines of text."""

from __future__ import annotations

import linecache
import os
import re
import sys
import threading
import traceback
from collections.abc import Collection, Iterator
from types import FrameType

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_FRAMES = 24


def of_threads(idents: Collection[int], with_source: bool = True) -> list[str]:
    """The main thread is always shown, and first: after the script's end it runs the exit handlers."""
    frames = sys._current_frames()
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    lines = []
    for ident in [*names, *frames.keys() - names.keys()]:
        if (ident in idents or ident == threading.main_thread().ident) and ident in frames:
            lines.append(f"{names.get(ident, 'A native thread')} (most recent call last):")
            lines += _calls(frames[ident], with_source)
    return lines


def _calls(innermost: FrameType, with_source: bool) -> Iterator[str]:
    stack: list[tuple[str, int, str]] = []
    for frame, line in traceback.walk_stack(innermost):
        file = frame.f_code.co_filename
        is_plumbing = file == threading.__file__ or (not stack and file.startswith(PACKAGE))
        if not is_plumbing or not (stack or frame.f_back):
            stack.append((file, line, frame.f_code.co_name))
        if len(stack) == _MOST_FRAMES:
            break
    for file, line, name in reversed(stack):
        yield f'  File "{file}", line {line}, in {name}'
        if with_source and (source := linecache.getline(file, line or 0).strip()):
            yield f"    {source}"


def from_dump(dump: str) -> list[str]:
    """From what faulthandler writes: the newest thread first, and in each the innermost call."""
    lines = []
    for thread in reversed(dump.split("\n\n")):
        frames = re.findall(r'^  File "(.*)", line (\S+) in (.*)$', thread, re.MULTILINE)
        if any(not file.startswith(PACKAGE) and file != threading.__file__ for file, _, _ in frames):
            lines.append("A thread (most recent call last):")
            lines += [f'  File "{f}", line {n}, in {name}' for f, n, name in reversed(frames[:_MOST_FRAMES])]
    return lines
