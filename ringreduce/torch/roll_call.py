"""How the ranks learn, once a round, where each of them is and which gradients exist.

Everything here is a Max allreduce, so a rank that has joined takes part without knowing it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringreduce.collectives.allreduce import Allreduce
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.ops import ReduceOp
from ringreduce.coordinator.coordinator import Coordinator


class Answer(NamedTuple):
    in_backward: int = 0
    in_step: int = 0
    optimizer: int = 0  # The number of the one that is stepping.
    known: int = 0  # How many parameters this rank has wrapped.
    offer: int = 0  # A digest of the gradients that it wants reduced; 0 for none.
    unplanned: int = 0  # Some of them are in no bucket yet.
    again: int = 0  # A gradient arrived after its bucket had left.
    discards: int = 0  # How often it has thrown gradients away since its last step.
    tampered: int = 0  # Its rank plus one, if it changed gradients that were not yet reduced.
    late: int = 0
    donor: int = 0  # Its rank plus one, unless it is late.


class Roll(NamedTuple):
    most: Answer
    least: Answer
    everyone_answered: bool


def call(own: Answer, coordinator: Coordinator) -> Roll:
    return hear(start(own, coordinator, wake=False), coordinator)


def start(own: Answer, coordinator: Coordinator, wake: bool) -> Allreduce:
    answers = np.array((*own, *[-value for value in own]), np.int64)
    return _submit(answers, "the optimizers' roll call", coordinator, wake)


def hear(request: Allreduce, coordinator: Coordinator) -> Roll:
    coordinator.wait(request)
    values, half = request.result[0].tolist(), len(Answer._fields)
    least = Answer(*[-value for value in values[half:]])
    return Roll(Answer(*values[:half]), least, not request.short_handed)


def largest(values: NDArray[np.int32], coordinator: Coordinator) -> None:
    """Replace each value with the largest that any rank has."""
    coordinator.wait(_submit(values, "the optimizers' census", coordinator, wake=False))


def _submit(values: np.ndarray, name: str, coordinator: Coordinator, wake: bool) -> Allreduce:
    request = Allreduce(ARRAYS, coordinator.group, (values,), ReduceOp.Max, in_place=True)
    coordinator.submit(request, name, wake)
    return request
