"""Keeps DistributedOptimizer's options in a saved model, as an asset that plain Keras ignores."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import keras

from ringreduce.collectives.ops import ReduceOp
from ringreduce.keras import internals
from ringreduce.keras.optimizer import innermost
from ringreduce.process_sets import global_process_set

_FILE = "ringreduce.json"
_DEFAULTS = {
    "op": ReduceOp.Average,
    "gradient_predivide_factor": 1,
    "sparse_as_dense": False,
    "scale_local_gradients": True,
    "backward_passes_per_step": 1,
    "local_places": [],
    "had_process_set": False,
}


def options_of(optimizer: Any) -> dict[str, Any]:
    """Those of a loaded optimizer that are not the defaults."""
    return dict(json.loads(getattr(innermost(optimizer), "ringreduce_saved", "{}")))


def _save(optimizer: Any, directory: str) -> None:
    if (distribution := getattr(optimizer, "ringreduce_distribution", None)) is None:
        return
    reducer, trained = distribution.reducer, internals.variables_to_train(optimizer)
    shared = set(map(id, reducer.shared(trained)))
    options = {
        "op": int(reducer.how.op),
        "gradient_predivide_factor": float(reducer.how.postscale),
        "sparse_as_dense": bool(reducer.sparse_as_dense),
        "scale_local_gradients": bool(reducer.scale_local_gradients),
        # Keras itself saves passes that are averaged.
        "backward_passes_per_step": optimizer.gradient_accumulation_steps if distribution.sums_passes else 1,
        "local_places": [place for place, each in enumerate(trained) if id(each) not in shared],
        "had_process_set": reducer.process_set is not global_process_set,
    }
    # Any asset makes Keras unpack the whole file to load it.
    if chosen := {name: value for name, value in options.items() if value != _DEFAULTS[name]}:
        Path(directory, _FILE).write_text(json.dumps(chosen))


def _load(optimizer: Any, directory: str | None) -> None:
    if directory and (file := Path(directory, _FILE)).exists():
        optimizer.ringreduce_saved = file.read_text()


keras.Optimizer.save_assets, keras.Optimizer.load_assets = _save, _load
