"""The replica check for loops that never return to Python: an op counts the steps."""

from __future__ import annotations

from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from ringreduce.collectives import control
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.diagnostics import replicas
from ringreduce.tensorflow.spec import Spec, process_set_of

_CURE = "Call broadcast_variables() before the second step, and apply only reduced gradients."

_steps: WeakKeyDictionary[Coordinator, Counter[int]] = WeakKeyDictionary()
control.after_join.append(lambda last: _steps.clear())  # The ranks have made different numbers of steps.


def count_step(spec: Spec, samples: NDArray[Any]) -> int:
    """`samples` has values of several variables, one after the other."""
    coordinator = process_set_of(spec.process_set).coordinator()
    model, *variables = spec.how
    steps = _steps.setdefault(coordinator, Counter())
    steps[model] += 1
    if replicas.is_due(steps[model]):
        fingerprints = []
        for name, count, epsilon in zip(variables[::3], variables[1::3], variables[2::3], strict=True):
            own, samples = samples[:count], samples[count:]
            fingerprints.append(
                replicas.Fingerprint(f"variable {name!r}", own, replicas.tolerance(epsilon), _CURE)
            )
        replicas.check(fingerprints, steps[model], coordinator)
    return steps[model]
