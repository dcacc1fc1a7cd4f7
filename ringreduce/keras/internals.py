"""Every private name of Keras's that we lean on, and the ways in which we change its classes.

tests/keras/check_internals.py guards them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def follow(owner: type, method: str, after: Callable[..., Any]) -> None:
    """The method now returns `after(self, its own result)`."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def followed(self: Any, *args: Any, **kwargs: Any) -> Any:
        return after(self, original(self, *args, **kwargs))

    setattr(owner, method, followed)


def precede(owner: type, method: str, before: Callable[..., Any]) -> None:
    """The method now begins with `before(self)`."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def preceded(self: Any, *args: Any, **kwargs: Any) -> Any:
        before(self)
        return original(self, *args, **kwargs)

    setattr(owner, method, preceded)


def build(optimizer: Any, variables: list[Any]) -> None:
    if not optimizer.built:
        optimizer.build(variables)
        optimizer.built = True


def variables_to_train(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def passes_made(optimizer: Any) -> Any:
    """Unlike `iterations`, it also counts those that only accumulate."""
    return optimizer._iterations


def accumulators(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "_accumulated_gradients", ()))


def accumulator(optimizer: Any, variable: Any) -> Any:
    return optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]


def velocities(optimizer: Any) -> list[Any]:
    """SGD's and RMSprop's, which have the learning rate multiplied in."""
    found = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ())
    return [each for each in found if each is not None] if getattr(optimizer, "momentum", 0) else []


def model_of(callback: Any) -> Any:
    """Unlike `callback.model` it does not fetch JAX's state, so its variables may have no values."""
    return callback._model


def layers_of(model: Any) -> list[Any]:
    """At any depth."""
    return list(model._flatten_layers(include_self=False))


def is_built(model: Any) -> bool:
    """A model that only holds others, such as a GAN, is never built itself."""
    return bool(model.built or (model.weights and all(layer.built for layer in layers_of(model))))


def build_from(model: Any, batch: Any) -> bool:
    """False for a model that only its own train_step knows how to call."""
    try:
        model._symbolic_build(data_batch=batch)
    except (RuntimeError, ValueError):
        return False
    return True
