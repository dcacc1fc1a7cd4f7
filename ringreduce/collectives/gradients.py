"""The gradient of each collective, for every framework, with Horovod's scaling.

Each rule turns the gradients of a collective's results into those of its inputs, by further
collectives that can be differentiated in their turn. Numbers may be symbolic tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ringreduce.collectives.ops import ReduceOp


class Peers(Protocol):
    """A framework's collectives on one process set."""

    size: Any

    def allreduce(self, tensors: Sequence[Any], op: int, prescale: float, postscale: float) -> list[Any]: ...

    def allgather(self, tensors: Sequence[Any]) -> list[Any]: ...

    def alltoall(self, tensor: Any, splits: Any) -> Any: ...

    def keep_if(self, condition: Any, tensor: Any) -> Any:
        """The tensor, or zeros like it."""


Rule = Callable[[Peers, Sequence[Any]], list[Any]]  # One of those below, with the rest of its arguments.


def allreduce(peers: Peers, upstream: Sequence[Any], op: int, prescale: float, postscale: float) -> list[Any]:
    """The same reduction. That is the true derivative for Sum and Average only."""
    return peers.allreduce(upstream, op, prescale, postscale)


def allgather(peers: Peers, upstream: Sequence[Any], own_rows: Sequence[slice]) -> list[Any]:
    averages = peers.allreduce(upstream, ReduceOp.Average, 1, 1)
    return [average[rows] for average, rows in zip(averages, own_rows, strict=True)]


def broadcast(peers: Peers, upstream: Sequence[Any], is_root: Any) -> list[Any]:
    return [peers.keep_if(is_root, each) for each in peers.allreduce(upstream, ReduceOp.Average, 1, 1)]


def alltoall(peers: Peers, upstream: Sequence[Any], received_splits: Any) -> list[Any]:
    return [peers.alltoall(upstream[0], received_splits)]


def reducescatter(
    peers: Peers, upstream: Sequence[Any], op: int, prescale: float, postscale: float
) -> list[Any]:
    if op not in (ReduceOp.Sum, ReduceOp.Average):
        raise NotImplementedError(
            f"reducescatter with op={ReduceOp(op).name} has no gradient. Detach its input."
        )
    factor = prescale * postscale * (peers.size if op == ReduceOp.Sum else 1)
    return [gathered * factor for gathered in peers.allgather(upstream)]
