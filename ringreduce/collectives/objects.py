"""Collectives on Python objects, which travel pickled."""

from __future__ import annotations

import pickle
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from ringreduce.collectives.allgather import Allgather
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.broadcast import check_root
from ringreduce.coordinator.signature import Signature
from ringreduce.errors import RingreduceError
from ringreduce.process_sets import ProcessSet, global_process_set

T = TypeVar("T")


class _Unpicklable(str):
    """Sent in an object's place, so that every rank learns of the failure and none is left waiting."""


def broadcast_object(
    obj: T, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """The root's object. What the other ranks pass is ignored."""
    group = process_set.coordinator().group
    root = check_root(root_rank, group)
    pickles = _gather("broadcast_object", [obj] if group.job_rank == root else [], root, name, process_set)
    received: T = _load(pickles[group.ranks.index(root)])
    return obj if group.job_rank == root else received


def allgather_object(
    obj: T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[T]:
    """Every rank's object, in rank order."""
    return [_load(each) for each in _gather("allgather_object", [obj], None, name, process_set)]


def _gather(
    collective: str, own: list[Any], root: int | None, name: str | None, process_set: ProcessSet
) -> list[Any]:
    coordinator = process_set.coordinator()
    try:
        pickled = cloudpickle.dumps(own[0]) if own else b""
    except Exception as error:
        rank = coordinator.group.job_rank
        problem = f"{collective}: rank {rank} cannot pickle its object: {error}. Pass plain data instead."
        pickled = pickle.dumps(_Unpicklable(problem))
    request = Allgather(ARRAYS, coordinator.group, [np.frombuffer(pickled, np.uint8)])
    request.signature = Signature(collective, request.signature.tensors, root=root)
    coordinator.run(request, name)
    return np.split(request.result[0], np.cumsum(request.rows[0])[:-1])


def _load(pickled: Any) -> Any:
    obj = pickle.loads(pickled)
    if isinstance(obj, _Unpicklable):
        raise RingreduceError(str(obj))
    return obj
