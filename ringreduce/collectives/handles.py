"""Requests that run in the background."""

from __future__ import annotations

import itertools
import time
from typing import Any

from ringreduce.collectives.operands import TensorRequest

_numbers = itertools.count(1)


class Handle(int):
    """An int, as Horovod's is, that owns its result: dropping the handle frees the tensors."""

    request: TensorRequest | None


def submit(request: TensorRequest, name: str | None, wake: bool = True, depth: int = 1) -> Handle:
    """The request knows its coordinator. `depth` is how far at least the user's code is."""
    request.coordinator.submit(request, name, wake, depth + 1)
    handle = Handle(next(_numbers))
    handle.request = request
    return handle


def poll(handle: int) -> bool:
    """Whether synchronize() would return at once."""
    if not isinstance(handle, Handle):
        _check_unknown(handle)
        return True
    if handle.request is None:
        return True
    if not handle.request.done:
        handle.request.polled_at = time.monotonic()
        return False
    handle.request.coordinator.release_name(handle.request)
    if handle.request.flight is not None:
        handle.request.flight.arrive()
    return True


def synchronize(handle: int) -> Any:
    """Wait for the operation and return its result, once; after that, None."""
    if not isinstance(handle, Handle):
        _check_unknown(handle)
        return None
    request = handle.request
    if request is None:
        return None
    request.coordinator.wait(request)
    handle.request = None
    return request.collect()


def _check_unknown(handle: object) -> None:
    """Horovod ignores a number that is no handle. One that was made from a handle has lost its request."""
    if not isinstance(handle, int) or 0 < handle < next(_numbers):
        raise TypeError(f"Pass the very object that one of the _async functions returned, not {handle!r}.")
