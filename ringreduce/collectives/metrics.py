"""Scores that do not depend on the number of ranks."""

from __future__ import annotations

from typing import Any

import numpy as np

from ringreduce.collectives.allreduce import Allreduce
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.ops import ReduceOp
from ringreduce.process_sets import ProcessSet, global_process_set


def average_metric(
    mean: Any, count: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """The mean over all ranks' samples, from each rank's `mean` over its `count` samples.

    `mean` is a number, which gives a float, or an array or tensor, which gives a NumPy array. Where
    `count` is 0 its value is ignored, so it may be NaN.
    """
    coordinator = process_set.coordinator()
    weight = float(count)
    if not 0 <= weight < np.inf:
        raise ValueError(
            f"average_metric on rank {coordinator.group.job_rank}: count must be 0 or more, not {count}."
        )
    own = np.asarray(mean.tolist() if hasattr(mean, "tolist") else mean, np.float64)
    sums = [own * weight if weight else np.zeros_like(own), np.array(weight)]
    request = Allreduce(ARRAYS, coordinator.group, sums, ReduceOp.Sum, purpose="average_metric")
    coordinator.run(request, name)
    total, samples = request.result
    average = total / samples if samples else np.full_like(total, np.nan)
    return average if own.ndim else float(average)
