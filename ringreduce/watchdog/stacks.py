"""Python stacks as lines of text."""

from __future__ import annotations

import os
import re
import sys
import threading
import traceback
from collections.abc import Collection

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_FRAMES = 24


def of_threads(idents: Collection[int]) -> list[str]:
    """The main thread is always shown, and first: after the script's end it runs the exit handlers."""
    frames = sys._current_frames()
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    lines = []
    for ident in [*names, *frames.keys() - names.keys()]:
        if (ident in idents or ident == threading.main_thread().ident) and ident in frames:
            stack = traceback.extract_stack(frames[ident])
            while len(stack) > 1 and stack[-1].filename.startswith((PACKAGE, threading.__file__)):
                stack.pop()
            while len(stack) > 1 and stack[0].filename == threading.__file__:
                del stack[0]
            lines.append(f"{names.get(ident, 'A native thread')} (most recent call last):")
            lines += "".join(traceback.format_list(stack[-_MOST_FRAMES:])).splitlines()
    return lines


def from_dump(dump: str) -> list[str]:
    """From what faulthandler writes: the newest thread first, and in each the innermost call."""
    lines = []
    for thread in reversed(dump.split("\n\n")):
        frames = re.findall(r'^  File "(.*)", line (\S+) in (.*)$', thread, re.MULTILINE)
        if any(not file.startswith(PACKAGE) and file != threading.__file__ for file, _, _ in frames):
            lines.append("A thread (most recent call last):")
            lines += [f'  File "{f}", line {n}, in {name}' for f, n, name in reversed(frames[:_MOST_FRAMES])]
    return lines
