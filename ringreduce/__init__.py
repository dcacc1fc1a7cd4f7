"""Data-parallel training. This module's collectives take NumPy and CuPy arrays."""

from typing import Any

from ringreduce.collectives.api import Collectives
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.common import *  # noqa: F403
from ringreduce.version import __version__ as __version__

_collectives: Collectives[Any] = Collectives(ARRAYS)
allreduce = _collectives.allreduce
allreduce_ = _collectives.allreduce_
allreduce_async = _collectives.allreduce_async
allreduce_async_ = _collectives.allreduce_async_
grouped_allreduce = _collectives.grouped_allreduce
grouped_allreduce_ = _collectives.grouped_allreduce_
grouped_allreduce_async = _collectives.grouped_allreduce_async
grouped_allreduce_async_ = _collectives.grouped_allreduce_async_
allgather = _collectives.allgather
allgather_async = _collectives.allgather_async
grouped_allgather = _collectives.grouped_allgather
grouped_allgather_async = _collectives.grouped_allgather_async
broadcast = _collectives.broadcast
broadcast_ = _collectives.broadcast_
broadcast_async = _collectives.broadcast_async
broadcast_async_ = _collectives.broadcast_async_
alltoall = _collectives.alltoall
alltoall_async = _collectives.alltoall_async
reducescatter = _collectives.reducescatter
reducescatter_async = _collectives.reducescatter_async
grouped_reducescatter = _collectives.grouped_reducescatter
grouped_reducescatter_async = _collectives.grouped_reducescatter_async


def __getattr__(name: str) -> Any:
    if name == "run":  # The launcher is of no use to a rank, so it is loaded only when asked for.
        from ringreduce.launcher.function import run

        return run
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
