"""Values that a State restores in place, because the script holds on to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ringreduce import runtime
from ringreduce.errors import RingreduceError

# Longer or deeper containers are data, and looking through them would slow every commit.
_MOST_ITEMS, _DEPTH = 64, 2


class StateHandler:
    """A subclass defines state_dict() and load_state_dict(), or Horovod's save() and restore()."""

    replicated = False  # True if all ranks have the same, so that one on each host can speak for them.

    def __init__(self, value: Any) -> None:
        self.value = value

    def set_value(self, value: Any) -> None:
        self.value = value

    def state_dict(self) -> Any:
        self.save()
        return {name: each for name, each in vars(self).items() if name != "value"}

    def load_state_dict(self, stored: Any) -> None:
        vars(self).update(stored)
        self.restore()

    def gather(self, wanted: bool) -> None:
        """Collective, before state_dict(), which only the ranks that pass `wanted` will call."""

    def own_state(self) -> Any:
        """The part of a replicated value in which the ranks differ all the same."""

    def load_own_state(self, stored: Any) -> None:
        pass

    def save(self) -> None:
        """Copy the value's state into attributes of the handler."""
        raise NotImplementedError(f"{type(self).__name__} needs save() or state_dict().")

    def restore(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs restore() or load_state_dict().")


class StateDictHandler(StateHandler):
    """For schedulers, loss scalers, and whatever else has the two methods."""

    def state_dict(self) -> Any:
        return self.value.state_dict()

    def load_state_dict(self, stored: Any) -> None:
        self.value.load_state_dict(stored)


class _GeneratorHandler(StateHandler):
    def state_dict(self) -> Any:
        return self.value.bit_generator.state

    def load_state_dict(self, stored: Any) -> None:
        self.value.bit_generator.state = stored


Find = Callable[[Any], StateHandler | None]


class _ContainerHandler(StateHandler):
    """A list, tuple or dict with models or the like in it. Copies of those would be cut off from training."""

    def __init__(self, value: Any, find: Find) -> None:
        super().__init__(value)
        self._find = find
        self.replicated = all(
            (handler := find(each)) and handler.replicated for each in _items(value).values()
        )

    def inner(self) -> Iterator[StateHandler]:
        return filter(None, map(self._find, _items(self.value).values()))

    def gather(self, wanted: bool) -> None:
        for handler in self.inner():
            handler.gather(wanted)

    def state_dict(self) -> dict[Any, tuple[bool, Any]]:
        return {
            key: (True, handler.state_dict()) if (handler := self._find(each)) else (False, each)
            for key, each in _items(self.value).items()
        }

    def load_state_dict(self, stored: dict[Any, tuple[bool, Any]]) -> None:
        present, items = _items(self.value), {}
        for key, (in_place, each) in stored.items():
            items[key] = present.get(key) if in_place else each
            if in_place and (handler := self._find(items[key])):
                handler.load_state_dict(each)
            elif in_place:
                raise RingreduceError(
                    f"rank {runtime.rank()}: the commit has an item {key!r} to restore in place, which the "
                    f"State's {type(self.value).__name__} lacks. Add it before you call the elastic function."
                )
        if isinstance(self.value, dict):
            self.value.clear()
            self.value.update(items)
        elif isinstance(self.value, list):
            self.value[:] = items.values()


def _items(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))


def nested(value: Any, find: Find, depth: int = _DEPTH) -> StateHandler | None:
    """The handler that `find` gives, or one for a short container of values for which it gives some."""
    handler = find(value)
    if handler or not depth or type(value) not in (list, tuple, dict) or len(value) > _MOST_ITEMS:
        return handler
    found = [nested(each, find, depth - 1) is not None for each in _items(value).values()]
    fits = any(found) and (all(found) or type(value) is not tuple)  # A tuple's items cannot be replaced.
    return _ContainerHandler(value, partial(nested, find=find, depth=depth - 1)) if fits else None


def leaves(handler: StateHandler) -> Iterator[StateHandler]:
    """Itself, or for a container the handlers of what is inside."""
    if isinstance(handler, _ContainerHandler):
        for each in handler.inner():
            yield from leaves(each)
    else:
        yield handler


def handler_for(value: Any) -> StateHandler | None:
    if isinstance(value, np.random.Generator):
        return _GeneratorHandler(value)
    if all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict")):
        return StateDictHandler(value)
    return None
