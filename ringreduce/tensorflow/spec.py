"""What an op is to do. It travels in the graph as text, so a saved graph needs no state of ours."""

from __future__ import annotations

import functools
import json
from typing import Any, NamedTuple

from ringreduce import process_sets
from ringreduce.process_sets import ProcessSet

# Each kind of op, and whether its results are shaped like its inputs.
KINDS = {
    "allreduce": True,
    "broadcast": True,
    "allgather": False,
    "alltoall": False,
    "reducescatter": False,
    "join": False,
    "query": False,
    "check": False,
    "doubt": False,
}


def op_type(kind: str) -> str:
    return f"Ringreduce{kind.title()}"


class Spec(NamedTuple):
    kind: str
    process_set: int = 0
    how: tuple[Any, ...] = ()  # What the request takes after its tensors.
    name: str | None = None
    ignore_name_scope: bool = False
    overlap: bool = False  # Other work is waiting to run beside it.
    ordered: bool = True  # Every rank runs such ops in one order. Others match by their node's name.
    file: str = ""
    line: int = 0

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def encode(self) -> str:
        return json.dumps(self)

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def decode(text: str | bytes) -> Spec:
        kind, process_set, how, *rest = json.loads(text)
        return Spec(kind, process_set, tuple(how), *rest)


def number_of(process_set: ProcessSet) -> int:
    if process_set is process_sets.global_process_set:
        return 0  # A graph may be built before init().
    if process_set.process_set_id is None:
        process_set.coordinator()  # Raises, with the cure.
    return process_set.process_set_id or 0


def process_set_of(number: int) -> ProcessSet:
    if number == 0:
        return process_sets.global_process_set
    for each in process_sets.registered:
        if each.process_set_id == number:
            return each
    raise ValueError(f"no process set has the id {number}. Add it before running ops that use it.")
