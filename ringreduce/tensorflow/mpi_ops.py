"""The collectives' public forms, with Horovod's arguments. The device arguments have no effect."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ringreduce.collectives.api import as_list, resolve_op
from ringreduce.collectives.compression import Compressor, compressed
from ringreduce.collectives.ops import ReduceOp
from ringreduce.common import *  # noqa: F403
from ringreduce.process_sets import ProcessSet
from ringreduce.process_sets import global_process_set as everyone
from ringreduce.tensorflow.backend import TENSORFLOW, allreduce_slices, as_written
from ringreduce.tensorflow.peers import Peers
from ringreduce.tensorflow.spec import number_of


@as_written
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = everyone,
    ignore_name_scope: bool = False,
) -> Any:
    """postscale_factor * op(prescale_factor * tensor) over the ranks. The default op is Average."""
    peers = Peers(number_of(process_set), name, ignore_name_scope)
    return _allreduce(
        peers, [tensor], compression, resolve_op(op, average), prescale_factor, postscale_factor
    )[0]


@as_written
def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = everyone,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    peers = Peers(number_of(process_set), name, ignore_name_scope)
    return _allreduce(
        peers, as_list(tensors), compression, resolve_op(op, average), prescale_factor, postscale_factor
    )


@as_written
def allgather(
    tensor: Any, name: str | None = None, ignore_name_scope: bool = False, process_set: ProcessSet = everyone
) -> Any:
    """All ranks' tensors joined along the first dimension, the only one that may differ."""
    return Peers(number_of(process_set), name, ignore_name_scope).allgather([tensor])[0]


@as_written
def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = everyone,
) -> list[Any]:
    return Peers(number_of(process_set), name, ignore_name_scope).allgather(as_list(tensors))


@as_written
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = everyone,
) -> Any:
    """The root's tensor. `root_rank` is a rank of the job, also within a process set."""
    return Peers(number_of(process_set), name, ignore_name_scope).broadcast([tensor], root_rank)[0]


@as_written
def broadcast_(
    variables: Iterable[Any], root_rank: int, name: str | None = None, process_set: ProcessSet = everyone
) -> list[Any]:
    """Give a list of variables the root's values, and return those."""
    variables = list(map(TENSORFLOW.unwrap, as_list(variables)))
    values = Peers(number_of(process_set), name).broadcast(variables, root_rank)
    return [variable.assign(value) for variable, value in zip(variables, values, strict=True)]


@as_written
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = everyone,
) -> Any:
    """Send splits[r] rows to rank r, or equal shares. With `splits`, also returns how many each rank sent."""
    rows, counts = Peers(number_of(process_set), name, ignore_name_scope).alltoall_with_splits(tensor, splits)
    return rows if splits is None else (rows, counts)


@as_written
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compressor,
    op: int = ReduceOp.Average,
    name: str | None = None,
    process_set: ProcessSet = everyone,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """This rank's share of the rows of the reduction: 7 rows over 3 ranks are 3, 2 and 2."""
    peers = Peers(number_of(process_set), name, ignore_name_scope)
    return _reducescatter(peers, [tensor], compression, op, prescale_factor, postscale_factor)[0]


@as_written
def grouped_reducescatter(
    tensors: Iterable[Any],
    device_dense: str = "",
    compression: Any = Compressor,
    op: int = ReduceOp.Average,
    process_set: ProcessSet = everyone,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    peers = Peers(number_of(process_set))
    return _reducescatter(peers, as_list(tensors), compression, op, prescale_factor, postscale_factor)


@as_written  # type: ignore[no-redef]
def join() -> Any:
    """Wait until every rank has joined. The result is the last one that did."""
    return Peers().number("join")


@as_written
def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """The process set's size, read when the graph runs and not when it is traced."""
    return Peers(process_set_id, name).number("query", "size")


@as_written
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """Whether this rank is in the set: 1 or 0; -1 before init(), and -2 for an unknown id."""
    return Peers(process_set_id, name).number("query", "included")


@as_written
def rank_op(name: str | None = None) -> Any:
    """rank(), read when the graph runs."""
    return Peers(0, name).number("query", "rank")


@as_written
def local_rank_op(name: str | None = None) -> Any:
    """local_rank(), read when the graph runs."""
    return Peers(0, name).number("query", "local_rank")


@as_written
def local_size_op(name: str | None = None) -> Any:
    """local_size(), read when the graph runs."""
    return Peers(0, name).number("query", "local_size")


def _allreduce(
    peers: Peers, tensors: Sequence[Any], compression: Any, op: int, prescale: float, postscale: float
) -> list[Any]:
    factors = prescale, postscale
    sparse = list(map(TENSORFLOW.is_sparse, tensors))
    if any(sparse) and factors != (1, 1):
        raise NotImplementedError("IndexedSlices take no scale factors. Multiply their values instead.")
    dense = [each for each in tensors if not TENSORFLOW.is_sparse(each)]
    results = iter(
        compressed(lambda each, wire: peers.allreduce(each, op, *factors, "", wire), dense, compression)
    )
    return [
        allreduce_slices(peers.part(str(index)), tensor, op) if sparse[index] else next(results)
        for index, tensor in enumerate(tensors)
    ]


def _reducescatter(
    peers: Peers, tensors: Sequence[Any], compression: Any, op: int, prescale: float, postscale: float
) -> list[Any]:
    return compressed(
        lambda each, wire: peers.reducescatter(each, op, prescale, postscale, wire), tensors, compression
    )
