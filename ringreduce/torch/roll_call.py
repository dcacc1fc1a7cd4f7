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
from ringreduce.errors import MismatchError

NO_STAKE = 1 << 62


class Answer(NamedTuple):
    in_backward: int = 0
    in_step: int = 0
    optimizer: int = 0  # The number of the one that is stepping.
    known: int = 0  # How many parameters this rank has wrapped.
    roster: int = 0  # A digest of their names and shapes.
    offer: int = 0  # The sum of the tokens of the gradients that it wants reduced; 0 for none.
    unplanned: int = 0  # Some of them are sparse, or in no bucket yet.
    again: int = 0  # A gradient arrived after its bucket had left.
    discarded: int = 0  # The last round whose result it threw away without a step.
    stake: int = NO_STAKE  # The last round to which it gave what it is about to step on.
    drops: int = 0  # How often since its last step it has thrown local gradients away.
    tampered: int = 0  # Its rank plus one, if it changed gradients that were not yet reduced.
    late: int = 0  # It did what follows backward, such as clipping, before the gradients were complete.
    donor: int = 0  # Least on the rank that has gone longest without being late.


class Roll(NamedTuple):
    most: Answer
    least: Answer
    everyone_answered: bool

    def check_parameters(self, rank: int, known: int) -> None:
        if self.most.known != self.least.known:
            raise MismatchError(
                f"DistributedOptimizer: the ranks have wrapped between {self.least.known} and "
                f"{self.most.known} parameters; rank {rank} has {known}. Build the same model and wrap "
                "the same optimizers, in the same order, on every rank."
            )
        if self.most.roster != self.least.roster:
            raise MismatchError(
                f"DistributedOptimizer: the ranks' parameters differ in name, shape or order (seen on rank "
                f"{rank}). Build the same model on every rank. If the order may differ, as it does after "
                "set(parameters), pass named_parameters."
            )

    def disagreement(self, rank: int) -> str | None:
        """Why the step that some ranks are about to take has no right answer."""
        most, least, _ = self
        if most.tampered:
            return (
                f"DistributedOptimizer: rank {most.tampered - 1} changed its gradients before they were "
                "reduced, by clipping or unscaling them for example. After no_sync(), or fewer passes than "
                "backward_passes_per_step, call optimizer.synchronize() before you change them."
            )
        skipped = least.stake <= most.discarded or (least.in_step and most.optimizer != least.optimizer)
        if most.in_step and (skipped or most.drops != least.drops):
            return (
                f"step(): some ranks skipped an optimizer's step that others took (seen on rank {rank}). "
                "Decide alike on every rank: call optimizer.synchronize() before you look at the "
                "gradients, and allreduce a loss before you branch on it."
            )
        return None


def start(own: Answer, coordinator: Coordinator, wake: bool) -> Allreduce:
    answers = np.array((*own, *[-value for value in own]), np.int64)
    return _submit(answers, "gradients, at the end of backward() or in step()", coordinator, wake)


def hear(request: Allreduce, coordinator: Coordinator) -> Roll:
    coordinator.wait(request)
    values, half = request.result[0].tolist(), len(Answer._fields)
    least = Answer(*[-value for value in values[half:]])
    return Roll(Answer(*values[:half]), least, not request.short_handed)


def largest(values: NDArray[np.int32], coordinator: Coordinator) -> None:
    """Replace each value with the largest that any rank has."""
    coordinator.wait(_submit(values, "which gradients the ranks have", coordinator, wake=False))


def _submit(values: np.ndarray, name: str, coordinator: Coordinator, wake: bool) -> Allreduce:
    request = Allreduce(ARRAYS, coordinator.group, (values,), ReduceOp.Max, in_place=True)
    coordinator.submit(request, name, wake)
    return request
