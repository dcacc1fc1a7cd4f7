"""Elastic training for TensorFlow."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from ringreduce import runtime
from ringreduce.elastic.handlers import StateHandler
from ringreduce.elastic.objects import ObjectState as ObjectState
from ringreduce.elastic.state import State as State
from ringreduce.elastic.state import run as run
from ringreduce.errors import RingreduceError


def _is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or isinstance(getattr(value, "value", None), tf.Variable)  # Keras's


class _VariablesHandler(StateHandler):
    def __init__(self, value: Any, variables: list[Any], session: Any, replicated: bool) -> None:
        super().__init__(value)
        self._variables, self._session, self.replicated = variables, session, replicated

    def state_dict(self) -> Any:
        return self._session.run(self._variables) if self._session else [v.numpy() for v in self._variables]

    def load_state_dict(self, stored: list[Any]) -> None:
        if len(stored) != len(self._variables):
            raise RingreduceError(
                f"rank {runtime.rank()}: the commit has {len(stored)} variables, and the State has "
                f"{len(self._variables)}. Create them all before you call the elastic function."
            )
        for variable, value in zip(self._variables, stored, strict=True):
            if self._session:  # Adds nothing to the graph, which may be finalised.
                self._session.run(variable.initializer, {variable.initializer.inputs[1]: value})
            else:
                variable.assign(value)


class TensorFlowState(ObjectState):
    """Restores `variables` in place, and any variables and tf.random.Generators among the other values."""

    def __init__(self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any) -> None:
        listed = tf.compat.v1.global_variables() if variables is None else list(variables)
        if variables is None and tf.executing_eagerly():
            raise ValueError("Only v1 graphs have global variables. Pass TensorFlowState the variables.")
        super().__init__(variables=listed, **kwargs)
        self.session = session

    def _handler_for(self, value: Any) -> StateHandler | None:
        session = None if tf.executing_eagerly() else self.session or tf.compat.v1.get_default_session()
        if value is self.variables:
            return _VariablesHandler(value, value, session, replicated=True)
        variable = value.state if isinstance(value, tf.random.Generator) else value
        if _is_variable(variable):
            return _VariablesHandler(value, [variable], session, replicated=False)
        return super()._handler_for(value)


def __getattr__(name: str) -> Any:
    if name != "TensorFlowKerasState":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("ringreduce.keras.elastic").KerasState  # Only then is Keras hooked.
