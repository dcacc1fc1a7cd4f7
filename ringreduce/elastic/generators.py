"""The global random generators, which roll back with every State."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np

# How to get and to set each one's state. Front ends add theirs.
GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "python": (random.getstate, random.setstate),
    "numpy": (lambda: np.random.get_state(legacy=False), np.random.set_state),
}


def capture() -> dict[str, Any]:
    return {name: get() for name, (get, _) in GENERATORS.items()}


def apply(states: dict[str, Any]) -> None:
    for name, (_, put) in GENERATORS.items():
        if name in states:
            put(states[name])
