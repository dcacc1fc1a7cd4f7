"""ObjectState: a State of named values, on which the frameworks' States build."""

from __future__ import annotations

import logging
import reprlib
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from ringreduce import runtime
from ringreduce.collectives import control
from ringreduce.collectives.objects import broadcast_object
from ringreduce.elastic import sampler
from ringreduce.elastic.commits import OWN, Contents
from ringreduce.elastic.handlers import StateDictHandler, StateHandler, handler_for, leaves, nested
from ringreduce.elastic.sampler import ElasticSampler
from ringreduce.elastic.state import State
from ringreduce.errors import RingreduceError
from ringreduce.process_sets import ProcessSet, global_process_set

_IN_PLACE = "restored in place"  # A name in commits, so a stored format. No attribute has it.

_log = logging.getLogger(__name__)
_states: weakref.WeakValueDictionary[int, ObjectState] = weakref.WeakValueDictionary()


class ObjectState(State):
    """The keyword arguments become attributes, and commits hold whatever those then are."""

    def __init__(self, bcast_object: object = None, get_rank: object = None, **kwargs: Any) -> None:
        super().__init__()
        for name in kwargs.keys() & dir(self):
            raise ValueError(f"{type(self).__name__} has a {name!r} of its own. Give the value another name.")
        self._names = list(kwargs)
        self._known_handlers: dict[str, StateHandler] = {}
        self._passed_over: list[int] | None = None  # The epochs of the last commit, if it was not made.
        vars(self).update(kwargs)
        _states[self._series] = self

    def __getattr__(self, name: str) -> Any:  # So that type checkers allow the values.
        raise AttributeError(f"{type(self).__name__} has no {name!r}. Pass {name}=... when you make it.")

    def _handler_for(self, value: Any) -> StateHandler | None:
        return handler_for(value)

    def _handlers(self) -> dict[str, StateHandler]:
        known = self._known_handlers
        for name in self._names:
            value = getattr(self, name)
            if name not in known or known[name].value is not value:
                known.pop(name, None)
                known |= {name: handler} if (handler := nested(value, self._handler_for)) else {}
        return known

    def _split(self) -> Contents:
        handlers, values, replicated = self._handlers(), {}, {}
        for name in self._names:
            handler = handlers.get(name)
            if handler and handler.replicated and name not in self._per_rank:
                replicated[name] = handler.state_dict
            else:
                values[name] = handler.state_dict() if handler else getattr(self, name)
            if handler and (own := handler.own_state()):
                values[name + OWN] = own
        if handlers:
            values[_IN_PLACE] = sorted(handlers)
        return Contents(values, replicated, self._per_rank)

    def _contents(self, writes: bool) -> Contents:
        for name, handler in self._handlers().items():
            handler.gather(
                writes or not handler.replicated or name in self._per_rank or self._has_own_state_dict()
            )
        return super()._contents(writes) if self._has_own_state_dict() else self._split()

    def _has_own_state_dict(self) -> bool:
        return type(self).state_dict is not ObjectState.state_dict

    def state_dict(self) -> dict[str, Any]:
        values, replicated, _ = self._split()
        return {**values, **{name: get() for name, get in replicated.items()}}

    def load_state_dict(self, values: dict[str, Any]) -> None:
        handlers = self._handlers()
        stored = [name for name in self._names if name in values]
        if not stored and set(self._names) - self._per_rank:
            raise RingreduceError(
                f"rank {runtime.rank()}: the commit holds {sorted(values.keys() - {_IN_PLACE})}, but the "
                f"State has {self._names}. If it is another script's, give this one a --state-dir of its own."
            )
        for name in stored:
            if name not in handlers and name in values.get(_IN_PLACE, ()):
                raise RingreduceError(
                    f"rank {runtime.rank()}: the commit restores state.{name} in place, but it is now "
                    f"{reprlib.repr(getattr(self, name))}. Make the object before you call the elastic "
                    "function, or keep a copy of its state_dict() in the State instead."
                )
        for name in stored:
            if name not in handlers:
                setattr(self, name, values[name])
                continue
            handlers[name].load_state_dict(values[name])
            if name + OWN in values:
                handlers[name].load_own_state(values[name + OWN])

    def _samplers(self) -> list[ElasticSampler]:
        return [each.value for each in self._leaves(self._names) if isinstance(each.value, ElasticSampler)]

    def _leaves(self, names: list[str]) -> list[StateHandler]:
        handlers = self._handlers()
        return [each for name in names if name in handlers for each in leaves(handlers[name])]

    def _can_commit(self) -> bool:
        """Not while the ranks run different numbers of steps: they would not all come."""
        epochs = [each.epoch for each in self._samplers() if each.uneven]
        if epochs and self._passed_over not in (None, epochs):
            _log.warning(
                "A whole epoch's commits were passed over. Call hvd.join() after the loop over batches."
            )
        self._passed_over = epochs or None
        return not epochs

    def _synced(self) -> None:
        """Whether set_epoch() keeps the progress must not depend on the rank."""
        for each in self._samplers():
            flags = broadcast_object((each._just_restored, each._in_pass), 0, "a sampler after sync()")
            each._just_restored, each._in_pass = flags

    def _check_names(self, stored: Collection[str]) -> None:
        missing = [f"state.{name}" for name in self._names if name not in stored]
        if missing and runtime.rank() == 0 and not self._has_own_state_dict():
            _log.warning(
                "The commit has no value for %s, so the script's own is kept. If the commit is another "
                "script's, give this one a --state-dir of its own.",
                ", ".join(missing),
            )

    def _restored(self, ranks: int) -> None:
        for each in self._samplers() if ranks == runtime.size() else ():
            each.restored_exactly()

    def _catch_up(self, last_rank: int) -> None:
        """Ranks that ran a step fewer take over the schedules and counters. join() does the optimizers."""
        shared = [name for name in self._names if name not in self._per_rank]
        schedules = [each for each in self._leaves(shared) if type(each) is StateDictHandler]
        counters = {name: value for name in shared if type(value := getattr(self, name)) is int}
        own = counters, [each.state_dict() for each in schedules]
        counters, states = broadcast_object(own, last_rank, "the State after join()")
        for name, value in counters.items():
            setattr(self, name, value)
        for schedule, stored in zip(schedules, states, strict=True):
            schedule.load_state_dict(stored)


@control.after_join.append
def _after_join(last_ranks: Mapping[ProcessSet, int]) -> None:
    for _, state in sorted(_states.items()):
        if any(each.uneven for each in state._samplers()):
            state._catch_up(last_ranks[global_process_set])
    sampler.settle()
