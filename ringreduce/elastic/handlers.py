"""Values that a State restores in place, because the script holds on to them."""

from __future__ import annotations

from typing import Any

import numpy as np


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


def handler_for(value: Any) -> StateHandler | None:
    if isinstance(value, np.random.Generator):
        return _GeneratorHandler(value)
    if all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict")):
        return StateDictHandler(value)
    return None
