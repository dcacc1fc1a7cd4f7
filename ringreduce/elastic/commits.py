"""Making a commit and getting it back. Every rank of the job takes part in each call.

The ranks swap their small values. Then one rank on each host writes those, and its own copy of the large
ones, to the host's vault. So nothing large crosses the network, and any one host has the whole commit.
"""

from __future__ import annotations

import functools
import logging
import os
import pickle
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ringreduce import runtime
from ringreduce.collectives.api import Collectives
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.objects import allgather_object, broadcast_object
from ringreduce.elastic import generators, layout, packing, vault
from ringreduce.elastic.layout import Body, Header
from ringreduce.elastic.packing import Packed
from ringreduce.elastic.vault import Vault
from ringreduce.errors import RingreduceError

# After a replicated value's name: the part of it in which the ranks differ. It only refines the value, so it
# is left out where it is large, and where a rank would get another's.
OWN = "'s own part"

SMALL_BYTES = 64 << 10
_EARLY_COMMITS = 2  # More than these on the way to run() look like training.
_GENERATORS = "random generators"  # No attribute has this name.

_arrays: Collectives[Any] = Collectives(ARRAYS)
_log = logging.getLogger(__name__)


class Contents(NamedTuple):
    """What one rank puts into a commit."""

    values: Mapping[str, Any]
    replicated: Mapping[str, Callable[[], Any]]  # Alike on all ranks, so only those that write look at them.
    per_rank: Collection[str]  # Kept for each rank, however large.


class Restored(NamedTuple):
    values: dict[str, Any]
    generators: dict[str, Any]  # Empty for a rank that the commit did not have.
    ranks: int


class Place:
    """Where one State's commits go. Only the ranks that write have a vault."""

    def __init__(self, series: int, held: Vault | None) -> None:
        self._series, self._vault = series, held
        self.writes = held is not None
        self.inherited = False  # An earlier launch left a commit, and it has not been loaded yet.
        self._passed_over = 0

    @classmethod
    def choose(cls, series: int) -> Place:
        """With ringrun's agents if there are any, or else in rank 0's own memory."""
        if vault.VARIABLE in os.environ:
            place = cls(series, _agents_vault() if os.environ["RINGREDUCE_LOCAL_RANK"] == "0" else None)
            if runtime.size() != int(os.environ["RINGREDUCE_SIZE"]):
                _log.warning("This job has only some of ringrun's ranks, so its commits end with them.")
            elif (found := place._newest()) and found[1].series > series:
                _log.warning(
                    "The last commit is of a State that the script makes later. This one starts anew."
                )
            else:
                place.inherited = bool(found and found[1].series == series)
                return place
        return cls(series, Vault.create() if runtime.rank() == 0 else None)

    def _own_newest(self) -> Header | None:
        return self._vault.newest() if self._vault else None

    def _newest(self) -> tuple[int, Header] | None:
        """The first rank that has the newest commit, and its header."""
        headers = allgather_object(self._own_newest(), "the newest commit")
        held = [(rank, header) for rank, header in enumerate(headers) if header]
        return max(held, key=lambda pair: pair[1].number, default=None)

    def regroup_wanted(self) -> bool:
        return any(allgather_object(bool(self._vault and self._vault.regroup), "check_host_updates"))

    def save(self, contents: Contents) -> bool:
        """When it returns, every host has the commit. The result is whether ringrun wants to regroup."""
        if self.inherited:  # The script is on its way from the top to run(), and must not undo its progress.
            self._passed_over += 1
            if self._passed_over == _EARLY_COMMITS + 1 and runtime.rank() == 0:
                _log.warning(
                    "This State's commits are passed over until it has taken up the one from an earlier "
                    "launch. Train in a function under @hvd.elastic.run, or call state.restore() first."
                )
            return False
        own, common = _pack(contents, self.writes)
        own[_GENERATORS] = packing.pack(generators.capture())
        large = {name: each.fingerprint() for name, each in common.items() if name in contents.values}
        gathered = allgather_object((self._own_newest(), large, packing.own_section(own)), "commit")
        headers, larges, owns = zip(*gathered, strict=True)
        number = self._next_number(headers)
        if differing := _differing(larges):
            own |= {name: common.pop(name) for name in differing if name in common}
            owns = tuple(allgather_object(packing.own_section(own), "a commit's values that differ"))
        if self._vault:
            body = Body([*owns, *packing.common_sections(common)])
            mark = functools.reduce(lambda mark, section: zlib.crc32(section, mark), owns, 0)
            header = Header(len(owns), number, body.length, self._series, runtime.rank(), mark)
            self._vault.store(header, body.write)
        regroup = np.array([bool(self._vault and self._vault.regroup)], np.float32)
        return bool(_arrays.allreduce_(regroup, name="the end of a commit")[0])

    def _next_number(self, headers: Iterable[Header | None]) -> int:
        last = max(filter(None, headers), key=lambda header: header.number, default=None)
        if last and last.series > self._series:
            raise RingreduceError(
                f"rank {runtime.rank()}: a State commits after one that was made later, but a relaunch "
                "brings back only one of them. Put all values into one State."
            )
        return last.number + 1 if last else 1

    def load(self) -> Restored | None:
        """The newest commit, if it is this State's. Hosts that lacked it have it afterwards."""
        found = self._newest()
        if not found or found[1].series != self._series:
            return None
        (root, header), rank, self.inherited = found, runtime.rank(), False
        body = np.empty(header.length, np.uint8)
        if self._vault and rank == root:
            with self._vault.reading() as (_, stored):
                body.data[:] = stored
        _arrays.broadcast_(body, root, "the last commit")
        if self._vault and self._own_newest() != header:
            self._vault.store_copy(header, body.data)

        sections = layout.sections(body.data)
        packed = packing.common_values(sections[header.ranks :]) | packing.own_values(sections[header.writer])
        own = packing.own_values(sections[rank]) if rank < header.ranks else {}
        if header.ranks == runtime.size():
            packed |= own
        else:
            packed = _for_other_ranks(packed | packing.own_values(sections[0]))
        values = {name: each.load() for name, each in packed.items() if name != _GENERATORS}
        return Restored(values, own[_GENERATORS].load() if own else {}, header.ranks)


def from_first_rank(contents: Contents) -> dict[str, Any]:
    """Rank 0's values, on the other ranks."""
    first, stored = runtime.rank() == 0, np.empty(0, np.uint8)
    if first:
        own, common = _pack(contents, writes=True)
        body = Body(packing.common_sections(_for_other_ranks(own | common)))
        body.write((stored := np.empty(body.length, np.uint8)).data)
    length = broadcast_object(stored.size, 0, "sync")
    stored = _arrays.broadcast_(stored if first else np.empty(length, np.uint8), 0, "sync's values")
    packed = {} if first else packing.common_values(layout.sections(stored.data))
    return {name: each.load() for name, each in packed.items() if name not in contents.per_rank}


def _differing(fingerprints: Sequence[Mapping[str, int]]) -> list[str]:
    """The large values that are not the same on all ranks."""
    names = sorted({name for each in fingerprints for name in each})
    return [name for name in names if len({each.get(name) for each in fingerprints}) > 1]


def _for_other_ranks(values: dict[str, Packed]) -> dict[str, Packed]:
    return {name: each for name, each in values.items() if not name.endswith(OWN)}


@functools.cache
def _agents_vault() -> Vault:
    try:
        return Vault.open(os.environ[vault.VARIABLE])
    except OSError as error:
        raise RingreduceError(
            f"rank {runtime.rank()} cannot reach the commits that ringrun's agent holds ({error}). "
            "Run the ranks as ringrun's user, and in its container."
        ) from None


def _pack(contents: Contents, writes: bool) -> tuple[dict[str, Packed], dict[str, Packed]]:
    """This rank's own values, and the large ones."""
    own: dict[str, Packed] = {}
    common: dict[str, Packed] = {}
    replicated = {name: get() for name, get in contents.replicated.items()} if writes else {}
    for name, value in {**contents.values, **replicated}.items():
        try:
            packed = packing.pack(value)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"rank {runtime.rank()} cannot commit state.{name}: {error}. Keep it outside the State."
            ) from error
        small = packed.size <= SMALL_BYTES and name not in replicated
        if small or name in contents.per_rank:
            own[name] = packed
        elif not name.endswith(OWN):
            common[name] = packed
    return own, common
