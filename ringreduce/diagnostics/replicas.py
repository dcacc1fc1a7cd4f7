"""Notices when the ranks' copies of a model have come apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringreduce import runtime
from ringreduce.collectives.allreduce import Allreduce
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.ops import ReduceOp
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.errors import MismatchError, rank_table

SAMPLES = 16  # Values to take from each parameter, evenly spread.

_FIRST_STEPS = (3, 10, 30)  # Scripts may broadcast after their first step.
_PERIOD = 100
_NOT_FINITE = 1e300  # Stands for NaN and infinity, which are no difference if every rank has them.


class Fingerprint(NamedTuple):
    subject: str  # Such as "parameter 'fc.weight'".
    values: Sequence[float] | NDArray[np.float64]
    tolerance: float  # As a share of the largest of the values.
    cure: str


def is_due(step: int) -> bool:
    """Steps count from 1."""
    return (step in _FIRST_STEPS or step % _PERIOD == 0) and runtime.current_job().settings.check_replicas


def epsilon_of(is_16_bit: bool) -> float:
    """For frameworks whose samples are taken in float32."""
    return 2**-7 if is_16_bit else 2**-23


def tolerance(epsilon: float) -> float:
    """Hosts with different processors may round an update differently."""
    return max(1e-4, 8 * epsilon)


def hyper_parameter(name: str, value: float) -> Fingerprint:
    cure = "Set it alike on every rank. If a scheduler follows the loss, give it allreduce(loss)."
    return Fingerprint(f"hyper-parameter {name}", [value], 1e-6, cure)


def check(fingerprints: Sequence[Fingerprint], step: int, coordinator: Coordinator) -> None:
    """Collective. Raises on every rank for the first that differs. Ranks that have joined do not count."""
    if not fingerprints:
        return
    own = np.concatenate([each.values for each in fingerprints], dtype=np.float64)
    own = np.nan_to_num(own, nan=_NOT_FINITE, posinf=_NOT_FINITE, neginf=_NOT_FINITE)
    most, negated_least = _largest(np.stack([own, -own]), coordinator)
    if np.array_equal(most, -negated_least):
        return
    start = 0
    for each in fingerprints:
        part = slice(start, start + len(each.values))
        spread, sizes = most[part] + negated_least[part], np.maximum(most[part], negated_least[part])
        if spread.max(initial=0) > each.tolerance * sizes[sizes < _NOT_FINITE].max(initial=0):
            rows = _compare(own[start + spread.argmax()], coordinator)
            raise MismatchError(
                f"step {step}: the ranks' copies of {each.subject} differ.\n{rows}\n{each.cure}\n"
                "If they are meant to differ, set RINGREDUCE_CHECK_REPLICAS=0."
            )
        start = part.stop


def _compare(own: float, coordinator: Coordinator) -> str:
    group = coordinator.group
    values = np.full(group.size, -np.inf)
    values[group.rank] = own
    held = zip(group.ranks, _largest(values, coordinator), strict=True)
    said = ((rank, "not finite" if v == _NOT_FINITE else f"{v:.9g}") for rank, v in held if v > -np.inf)
    return "\n".join(rank_table(said))


def _largest(values: NDArray[np.float64], coordinator: Coordinator) -> NDArray[np.float64]:
    request = Allreduce(ARRAYS, coordinator.group, (values,), ReduceOp.Max, in_place=True)
    coordinator.run(request, "the replica check")
    return values
