"""The algorithm and the sizes that a layout gets, where the user has set none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ringreduce.settings import MIB, Settings
from ringreduce.transports.topology import Place, Topology

KIB = 1 << 10

# The slot that is written, the one that is read, and the tensor's parts on both sides share a core's L2
# cache. Smaller slots spend more of their time at the barrier.
_SLOTS_IN_CACHE, _LEAST_SLOT, _SLOT = 4, 128 * KIB, 256 * KIB
# Ranks that take turns on a core pay a context switch for each barrier, and lose the cache anyway.
# With many of them the memory matters more.
_CROWDED_SLOT, _FEW_RANKS = 512 * KIB, 4
_LEAST_SHARE = 16 * KIB  # Of a slot, for each rank.

# Larger segments spend less time in Python; smaller ones fill the pipeline sooner and stay in cache.
SEGMENT, _LEAST_SEGMENT = 256 * KIB, 64 * KIB
# The stages inside and between hosts overlap only from one block to the next.
_LARGEST_BLOCK = 4 * MIB

# A bucket costs some tens of microseconds of Python. A small one starts sooner and leaves less to wait
# for after backward, which matters where transfers are slow and overlap with it.
_SMALL_BUCKET, _LARGE_BUCKET = 2 * MIB, 16 * MIB


class Choice(NamedTuple):
    """The fields are named after their settings. A size that the transport has no use for is 0."""

    transport: str
    slot_bytes: int
    segment_bytes: int


def choose(places: Sequence[Place], settings: Settings) -> Choice:
    """Every rank gets the same answer."""
    hosts = [[places[rank] for rank in ranks] for ranks in Topology((p.container for p in places), 0).hosts]
    transport = _transport(hosts, settings.transport)
    slot = settings.slot_bytes or _slot_bytes(hosts)
    segment = settings.segment_bytes or (_segment_bytes(hosts) if transport == "hierarchical" else SEGMENT)
    return Choice(transport, slot * (transport != "ring"), segment * (transport != "shared_memory"))


def bucket_bytes(overlaps_on_cpu: bool) -> int:
    return _SMALL_BUCKET if overlaps_on_cpu else _LARGE_BUCKET


def _transport(hosts: list[list[Place]], wanted: str) -> str:
    if wanted in ("ring", "shared_memory"):
        return wanted
    if len(hosts) == 1:
        return "shared_memory"
    return "ring" if wanted == "auto" and max(map(len, hosts)) == 1 else "hierarchical"


def _slot_bytes(hosts: list[list[Place]]) -> int:
    most_ranks = max(map(len, hosts))
    if any(len(host) > len(frozenset().union(*(place.cores for place in host))) for host in hosts):
        slot = _CROWDED_SLOT if most_ranks <= _FEW_RANKS else _SLOT
    else:
        fitting = min(place.cache_bytes // _SLOTS_IN_CACHE or _SLOT for host in hosts for place in host)
        slot = max(_LEAST_SLOT, min(fitting, _SLOT))
    return max(slot, most_ranks * _LEAST_SHARE)


def _segment_bytes(hosts: list[list[Place]]) -> int:
    """A block has a segment for each lane and host. The lanes share the cost of smaller segments."""
    lanes = min(map(len, hosts))
    wanted = max(_LARGEST_BLOCK // (lanes * len(hosts)), SEGMENT // lanes, _LEAST_SEGMENT)
    return min(1 << (wanted - 1).bit_length(), SEGMENT)
