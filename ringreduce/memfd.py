"""Files in memory that have no name."""

from __future__ import annotations

import ctypes
import os

_CLOSE_ON_EXEC = 1


def create(label: str) -> int:
    """As os.memfd_create, which a Python built against an old glibc lacks. Conda's Pythons are."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor
