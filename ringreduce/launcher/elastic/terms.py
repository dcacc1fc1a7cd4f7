"""What the elastic flags ask for, checked."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

from ringreduce.launcher import hosts
from ringreduce.launcher.failure import USAGE, LaunchError
from ringreduce.launcher.hosts import Host
from ringreduce.settings import Settings

_COOLDOWN = (10.0, 600.0)


@dataclass(frozen=True)
class Terms:
    least: int
    most: float
    hosts: list[Host]  # Empty if a script finds them.
    script: str | None
    slots: int  # For the script's hosts that have no count.
    reset_limit: float
    cooldown: tuple[float, float]
    timeout: float
    silence: float
    state_dir: str | None

    def describe(self) -> Iterator[str]:
        sizes = f"{self.least} to {self.most}" if self.most < math.inf else f"{self.least} or more"
        yield f"elastic: {sizes} ranks" + (f", on the hosts that {self.script} lists" if self.script else "")
        if self.state_dir:
            yield f"commits are saved in: {self.state_dir}"


def make(options: argparse.Namespace, listed: list[Host], chosen: Settings) -> Terms:
    size, script = options.num_proc, options.host_discovery_script
    if not script:
        size = size or sum(host.slots for host in listed)
        if size > sum(host.slots for host in listed):
            listed = hosts.place(listed, size)
    least = options.min_np or (min(size, options.max_np or size) if size else 1)
    most = options.max_np or (max(size, least) if size else math.inf)
    if least > most:
        raise LaunchError(f"--min-np {least} is more than --max-np {most}.", USAGE)
    if options.num_proc and options.num_proc > most:
        raise LaunchError(f"-np {size} is more than --max-np {most}.", USAGE)
    if not script and least > (room := sum(host.slots for host in listed)):
        raise LaunchError(f"--min-np {least} is more than the {room} slots. Lower it, or give more.", USAGE)
    shortest, longest = options.blacklist_cooldown_range or _COOLDOWN
    if shortest > longest:
        raise LaunchError("--blacklist-cooldown-range takes the shorter time first.", USAGE)
    if options.state_dir == "":
        raise LaunchError("--state-dir is empty. Name a folder.", USAGE)
    return Terms(
        least=least,
        most=most,
        hosts=listed,
        script=script,
        slots=options.slots_per_host or 1,
        reset_limit=math.inf if options.reset_limit is None else options.reset_limit,
        cooldown=(shortest, longest),
        timeout=chosen.elastic_timeout,
        silence=chosen.silence_seconds,
        state_dir=options.state_dir and os.path.abspath(os.path.expanduser(options.state_dir)),
    )
