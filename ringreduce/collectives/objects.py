"""Collectives on Python objects, which travel pickled."""

from __future__ import annotations

import contextlib
import io
import pickle
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from ringreduce.collectives.allgather import Allgather
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.broadcast import check_root
from ringreduce.collectives.operands import signature_of
from ringreduce.errors import RingreduceError
from ringreduce.process_sets import ProcessSet, global_process_set

T = TypeVar("T")

# A pickle starts with another byte. The reason follows, so that no rank is left waiting or wondering.
_UNPICKLABLE = b"!"
_LARGEST_FRAME = 256 << 10


def broadcast_object(
    obj: T, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """The root's object. What the other ranks pass is ignored."""
    group = process_set.coordinator().group
    root = check_root(root_rank, group)
    pickles = _gather("broadcast_object", [obj] if group.job_rank == root else [], root, name, process_set)
    return obj if group.job_rank == root else pickle.loads(pickles[group.ranks.index(root)])


def allgather_object(
    obj: T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[T]:
    """Every rank's object, in rank order."""
    return list(map(pickle.loads, _gather("allgather_object", [obj], None, name, process_set)))


def _gather(
    collective: str, own: list[Any], root: int | None, name: str | None, process_set: ProcessSet
) -> list[memoryview]:
    coordinator = process_set.coordinator()
    try:
        pickled = _pickle(own[0]) if own else b""
    except Exception as error:
        rank = coordinator.group.job_rank
        problem = f"{collective}: rank {rank} cannot pickle its object: {error}. Pass plain data instead."
        pickled = _UNPICKLABLE + problem.encode(errors="replace")
    request = Allgather(ARRAYS, coordinator.group, [np.frombuffer(pickled, np.uint8)])
    request.signature = signature_of(collective, request.signature.tensors, root=root)
    coordinator.run(request, name)
    everyones, ends = request.result[0].data, accumulate(request.rows[0], initial=0)
    pickles = [everyones[start:end] for start, end in pairwise(ends)]
    for each in pickles:
        if each[:1] == _UNPICKLABLE:
            raise RingreduceError(str(each[1:], "utf-8"))
    return pickles


class _Sink(io.BytesIO):
    names_the_script = False

    def write(self, data: Any) -> int:
        """Names come in pickle's frames. What is larger is one string's or array's contents."""
        if type(data) is bytes and len(data) <= _LARGEST_FRAME and b"__main__" in data:
            self.names_the_script = True
        return super().write(data)


def _pickle(obj: Any) -> bytes:
    """As cloudpickle would, which takes half as long again, and so is left for what needs it."""
    if not cloudpickle.list_registry_pickle_by_value():
        with contextlib.suppress(Exception):
            pickle.dump(obj, sink := _Sink(), pickle.HIGHEST_PROTOCOL)
            if not sink.names_the_script:
                return sink.getvalue()
    pickled: bytes = cloudpickle.dumps(obj)
    return pickled
