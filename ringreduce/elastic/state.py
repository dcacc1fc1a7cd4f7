"""State, which a script commits, and run, which brings the last commit back after a relaunch."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

from ringreduce import runtime
from ringreduce.common.exceptions import HostsUpdatedInterrupt
from ringreduce.elastic import commits, generators
from ringreduce.elastic.commits import Contents, Place
from ringreduce.elastic.vault import REGROUP_STATUS
from ringreduce.errors import RingreduceError

P = ParamSpec("P")
S = TypeVar("S", bound="State")
T = TypeVar("T")

_series = itertools.count()


class State:
    """Every rank calls commit(), save(), restore(), sync() and check_host_updates() together.

    A subclass says what it holds with state_dict() and load_state_dict().
    """

    def __init__(self, bcast_object: object = None, get_rank: object = None) -> None:
        """The arguments are Horovod's, and are not needed."""
        kind = type(self)
        if kind.save is not State.save and not self._has_own_state_dict():
            raise TypeError(
                f"{kind.__name__}.save() keeps its copy in a process that a relaunch ends. Define "
                "state_dict() and load_state_dict() in place of save(), restore() and sync()."
            )
        self._series = next(_series)
        self._chosen_place: Place | None = None
        self._reset_callbacks: list[Callable[[], object]] = []
        self._per_rank: set[str] = set()
        self._regroup = False

    def state_dict(self) -> dict[str, Any]:
        """What a commit holds: picklable values by name. They need not be copies."""
        raise NotImplementedError(f"{type(self).__name__} needs state_dict() and load_state_dict().")

    def load_state_dict(self, values: dict[str, Any]) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs load_state_dict().")

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Call each of these after a relaunch has restored a commit, when size() may have changed."""
        self._reset_callbacks += callbacks

    def register_per_rank(self, *names: str) -> None:
        """Keep each rank's own copy of these values however large they are, and leave them out of sync()."""
        self._per_rank.update(names)

    def commit(self) -> None:
        """Make this the point that the job returns to. If the hosts have changed, it does so now."""
        self._regroup = False
        self.save()
        if self._regroup:
            raise HostsUpdatedInterrupt(skip_sync=False)

    def save(self) -> None:
        """commit(), without heeding changes of the hosts."""
        if self._can_commit():
            self._regroup = self._place().save(self._contents(self._place().writes))

    def restore(self) -> None:
        """Go back to the last commit."""
        if not self._load():
            raise RingreduceError(
                f"rank {runtime.rank()}: there is no commit to restore. Call commit() or sync() first."
            )

    def sync(self) -> None:
        """Give every rank the values of rank 0, and save them."""
        if runtime.size() > 1 and (values := commits.from_first_rank(self._contents(runtime.rank() == 0))):
            self.load_state_dict(values)
        self._synced()
        self.save()

    def check_host_updates(self) -> None:
        """Commit only if the hosts have changed."""
        if self._can_commit() and self._place().regroup_wanted():
            self.commit()

    def reset(self) -> None:
        """For subclasses: called before the reset callbacks."""

    def on_reset(self) -> None:
        """Call reset() and the reset callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: object = None, update_res: object = None) -> None:
        """Horovod's hook, which is never called: the ranks hear of changes in commit()."""

    def _has_own_state_dict(self) -> bool:
        return type(self).state_dict is not State.state_dict

    def _can_commit(self) -> bool:
        return True

    def _contents(self, writes: bool) -> Contents:
        """Collective. Only a rank that `writes` will look at the replicated values."""
        return Contents(self.state_dict(), {}, self._per_rank)

    def _synced(self) -> None:
        """Every rank but the first has loaded values."""

    def _check_names(self, stored: Collection[str]) -> None:
        """A commit with these names has been loaded."""

    def _restored(self, ranks: int) -> None:
        """The commit was made by that many."""

    def _place(self) -> Place:
        self._chosen_place = self._chosen_place or Place.choose(self._series)
        return self._chosen_place

    def _resume(self) -> bool:
        """Load what an earlier launch left, if that is still to be done."""
        return self._place().inherited and self._load()

    def _load(self) -> bool:
        if restored := self._place().load():
            self.load_state_dict(restored.values)
            self._check_names(restored.values)
            generators.apply(restored.generators)
            self._restored(restored.ranks)
        return restored is not None


def run(func: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Decorates `func(state, ...)`, which then starts from the last commit, or else from rank 0's state."""

    @functools.wraps(func)
    def wrapper(state: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if state._resume():
            state.on_reset()
        else:
            state.sync()
        try:
            return func(state, *args, **kwargs)
        except HostsUpdatedInterrupt:
            sys.exit(REGROUP_STATUS)

    return wrapper


def run_fn(func: Callable[Concatenate[S, P], T], reset: object = None) -> Callable[Concatenate[S, P], T]:
    """Horovod's other spelling. `reset` is never called: new processes call init() themselves."""
    return run(func)
