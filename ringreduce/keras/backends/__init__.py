"""One module per Keras back end. Only the one in use is imported."""

from __future__ import annotations

import functools
import importlib

import keras

from ringreduce.keras.backends.base import Backend

_PLACES = {
    "tensorflow": ("ringreduce.tensorflow.backend", "TENSORFLOW"),
    "torch": ("ringreduce.keras.backends.torch", "TORCH"),
    "jax": ("ringreduce.keras.backends.jax", "JAX"),
}


@functools.cache
def current() -> Backend:
    name = keras.backend.backend()
    if name not in _PLACES:
        raise NotImplementedError(
            f"ringreduce cannot train on Keras's {name} back end. "
            f"Set KERAS_BACKEND to one of {', '.join(_PLACES)}."
        )
    module, instance = _PLACES[name]
    backend: Backend = getattr(importlib.import_module(module), instance)
    return backend
