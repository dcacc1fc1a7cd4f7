"""What a workload is. Each is written once for all libraries, and checks every sample after timing it."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import Any

from benchmarks.names import TORCH, Way
from benchmarks.team import Team

# An endless series. Each sample has its "seconds", and whatever else helps to judge them.
Samples = Iterator[dict[str, float]]


class Workload(abc.ABC):
    """A dataclass, so that `calibrate` can set its fields."""

    framework = TORCH
    # Its process set. That has launches of its own, since each set slows Horovod's every cycle.
    members: tuple[int, ...] = ()

    @abc.abstractmethod
    def ways(self, library: Any, team: Team) -> dict[Way, Samples]:
        """The samples of each way that `library` has to do this work."""

    def calibrate(self) -> dict[str, Any]:
        """Fields that depend on the machine. Found once, and given to every library."""
        return {}
