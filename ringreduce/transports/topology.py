"""Which ranks share a host."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import NamedTuple


class Place(NamedTuple):
    """Where a rank runs."""

    hostname: str
    machine: str  # Host names can repeat.
    processes: int  # Ranks in separate containers cannot see each other's memory.
    cores: frozenset[int]
    cache_bytes: int  # A core's L2 cache, or 0 where the kernel does not say.

    @classmethod
    def here(cls, host_id: str) -> Place:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.stat("/proc/self/ns/pid").st_ino
        cores = frozenset(os.sched_getaffinity(0))
        return cls(socket.gethostname(), boot_id + host_id, namespace, cores, _cache_bytes(min(cores)))

    @property
    def host(self) -> Hashable:
        return self.hostname, self.machine

    @property
    def container(self) -> Hashable:
        return self.host, self.processes


def _cache_bytes(core: int) -> int:
    with contextlib.suppress(OSError, ValueError):
        for cache in Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*"):
            if int((cache / "level").read_text()) == 2:
                return int((cache / "size").read_text().strip().removesuffix("K")) << 10
    return 0


class Topology:
    """Ranks grouped by a key each. Hosts are in the order of their first ranks, which lead them."""

    def __init__(self, keys: Iterable[Hashable], rank: int) -> None:
        by_key: dict[Hashable, list[int]] = {}
        for each, key in enumerate(keys):
            by_key.setdefault(key, []).append(each)
        self.hosts = list(by_key.values())
        self.host_of = {each: host for host, ranks in enumerate(self.hosts) for each in ranks}
        self.rank = rank
        self.host = self.host_of[rank]
        self.local_ranks = self.hosts[self.host]
        self.local_rank = self.local_ranks.index(rank)

    def lane(self, local_rank: int) -> list[int]:
        """The ranks that have this local rank."""
        return [ranks[local_rank] for ranks in self.hosts if local_rank < len(ranks)]
