"""Making the ranks' variables alike, and sending Python objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import tensorflow as tf

from ringreduce.collectives import objects
from ringreduce.process_sets import ProcessSet
from ringreduce.process_sets import global_process_set as everyone
from ringreduce.tensorflow.backend import as_written
from ringreduce.tensorflow.mpi_ops import broadcast_

T = TypeVar("T")


@as_written
def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: ProcessSet = everyone, inplace: bool = False
) -> Any:
    """Give the variables the root's values. In a graph, returns the op that does so."""
    assigned = broadcast_(variables, root_rank, "broadcast_variables", process_set)
    return None if tf.executing_eagerly() else tf.group(assigned)


def broadcast_global_variables(root_rank: int) -> Any:
    """The op that broadcasts every global variable of a v1 graph."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            "broadcast_global_variables() is for v1 graphs, which have a collection of global variables. "
            "Use broadcast_variables(model.variables, root_rank)."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    """Broadcasts every global variable once a session has initialised or restored them."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self.device = device

    def begin(self) -> None:
        with tf.device(self.device):
            self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = everyone,
) -> T:
    """The root's object. It works at once, and ignores `session`."""
    return objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0, session: Any = None, name: str | None = None, process_set: ProcessSet = everyone
) -> Callable[[T], T]:
    """A function of one object that calls broadcast_object() with these arguments."""
    return lambda obj: objects.broadcast_object(obj, root_rank, name, process_set)


def allgather_object(
    obj: T, session: Any = None, name: str | None = None, process_set: ProcessSet = everyone
) -> list[T]:
    """Every rank's object, in rank order. It works at once, and ignores `session`."""
    return objects.allgather_object(obj, name, process_set)
