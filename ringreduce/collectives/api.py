"""The collectives' public forms. Each front end exports the methods of one instance as its functions.

A name that ends in an underscore works in place, one with `_async` returns a handle for
synchronize(), and one with `grouped_` takes a list of tensors and treats it as one operation.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any, Generic, TypeVar

from ringreduce.collectives.allgather import Allgather
from ringreduce.collectives.allreduce import Allreduce, RecurringAllreduce
from ringreduce.collectives.alltoall import Alltoall
from ringreduce.collectives.broadcast import Broadcast
from ringreduce.collectives.compression import Compressor, compressed
from ringreduce.collectives.framework import Framework
from ringreduce.collectives.handles import submit, synchronize
from ringreduce.collectives.messages import Message, channel
from ringreduce.collectives.objects import allgather_object
from ringreduce.collectives.operands import TensorRequest
from ringreduce.collectives.ops import ReduceOp
from ringreduce.collectives.reducescatter import Reducescatter
from ringreduce.collectives.rooted import Gather, Reduce
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.process_sets import ProcessSet
from ringreduce.process_sets import global_process_set as everyone

T = TypeVar("T")
Kind = type[TensorRequest]
# Makes the results of a blocking call differentiable, given the inputs.
Attach = Callable[["Collectives[Any]", Sequence[Any], TensorRequest, ProcessSet], list[Any]]
Arguments = tuple[Any, ...]  # What a kind's constructor takes after the tensors.

_AVERAGE = ReduceOp.Average
_ONLY = itemgetter(0)


class Collectives(Generic[T]):
    def __init__(self, framework: Framework, attach: Attach | None = None) -> None:
        self._framework = framework
        self._attach = attach

    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        compression: Any = Compressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everyone,
    ) -> T:
        """postscale_factor * op(prescale_factor * tensor) over the ranks. The default op is Average."""
        how = resolve_op(op, average), prescale_factor, postscale_factor
        return self._compressed(Allreduce, (tensor,), compression, name, process_set, how)[0]

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everyone,
    ) -> T:
        how = resolve_op(op, average), prescale_factor, postscale_factor, "", True
        return self._run(Allreduce, (tensor,), name, process_set, how)[0]

    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everyone,
    ) -> int:
        how = resolve_op(op, average), prescale_factor, postscale_factor, False
        return self._start_allreduce(tensor, name, process_set, how)

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everyone,
    ) -> int:
        how = resolve_op(op, average), prescale_factor, postscale_factor, True
        return self._start_allreduce(tensor, name, process_set, how)

    def grouped_allreduce(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        compression: Any = Compressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everyone,
    ) -> list[T]:
        how = resolve_op(op, average), prescale_factor, postscale_factor
        return self._compressed(Allreduce, as_list(tensors), compression, name, process_set, how)

    def grouped_allreduce_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everyone,
    ) -> list[T]:
        how = resolve_op(op, average), prescale_factor, postscale_factor, "", True
        return self._run(Allreduce, as_list(tensors), name, process_set, how)

    def grouped_allreduce_async(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everyone,
    ) -> int:
        how = resolve_op(op, average), prescale_factor, postscale_factor
        return self._start(Allreduce, as_list(tensors), name, process_set, how, list)

    def grouped_allreduce_async_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everyone,
    ) -> int:
        how = resolve_op(op, average), prescale_factor, postscale_factor, "", True
        return self._start(Allreduce, as_list(tensors), name, process_set, how, list)

    def allgather(self, tensor: T, name: str | None = None, process_set: ProcessSet = everyone) -> T:
        """All ranks' tensors joined along the first dimension, the only one that may differ."""
        return self._run(Allgather, (tensor,), name, process_set, ())[0]

    def allgather_async(self, tensor: T, name: str | None = None, process_set: ProcessSet = everyone) -> int:
        return self._start(Allgather, (tensor,), name, process_set, (), _ONLY)

    def grouped_allgather(
        self, tensors: Iterable[T], name: str | None = None, process_set: ProcessSet = everyone
    ) -> list[T]:
        return self._run(Allgather, as_list(tensors), name, process_set, ())

    def grouped_allgather_async(
        self, tensors: Iterable[T], name: str | None = None, process_set: ProcessSet = everyone
    ) -> int:
        return self._start(Allgather, as_list(tensors), name, process_set, (), list)

    def allgather_ragged(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = everyone
    ) -> list[T]:
        """Each rank's tensor, whatever their shapes."""
        own: Any = tensor if hasattr(tensor, "reshape") else self._framework.unpack(tensor, False)[0]
        flat: Any = self.allgather(own.reshape(-1), name, process_set)
        shapes = allgather_object(tuple(own.shape), name, process_set)
        starts = accumulate(map(math.prod, shapes), initial=0)
        return [
            flat[at : at + math.prod(shape)].reshape(shape) for at, shape in zip(starts, shapes, strict=False)
        ]

    def gather(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = everyone
    ) -> T | None:
        """On the root, what allgather() gives; elsewhere None. It has no gradient."""
        result, _ = self._run(Gather, (tensor,), name, process_set, (root_rank,))
        return result if process_set.coordinator().group.job_rank == root_rank else None

    def reduce(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        op: int = _AVERAGE,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everyone,
    ) -> T | None:
        """On the root, what allreduce() gives; elsewhere None. It has no gradient."""
        how = root_rank, op, prescale_factor, postscale_factor
        (result,) = self._run(Reduce, (tensor,), name, process_set, how)
        return result if process_set.coordinator().group.job_rank == root_rank else None

    def broadcast(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = everyone
    ) -> T:
        """The root's tensor. `root_rank` is a rank of the job, also within a process set."""
        return self._run(Broadcast, (tensor,), name, process_set, (root_rank,))[0]

    def broadcast_(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = everyone
    ) -> T:
        return self._run(Broadcast, (tensor,), name, process_set, (root_rank, True))[0]

    def broadcast_async(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = everyone
    ) -> int:
        return self._start(Broadcast, (tensor,), name, process_set, (root_rank,), _ONLY)

    def broadcast_async_(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = everyone
    ) -> int:
        return self._start(Broadcast, (tensor,), name, process_set, (root_rank, True), _ONLY)

    def alltoall(
        self, tensor: T, splits: Any = None, name: str | None = None, process_set: ProcessSet = everyone
    ) -> Any:
        """Send splits[r] rows to rank r, or equal shares.

        Returns the rows received; with `splits`, also how many came from each rank.
        """
        result, received = self._run(Alltoall, (tensor,), name, process_set, (splits,))
        return result if splits is None else (result, received)

    def alltoall_async(
        self, tensor: T, splits: Any = None, name: str | None = None, process_set: ProcessSet = everyone
    ) -> int:
        """Its result is always the pair of the rows and their counts."""
        return self._start(Alltoall, (tensor,), name, process_set, (splits,), tuple)

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: Any = Compressor,
        op: int = _AVERAGE,
        process_set: ProcessSet = everyone,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """This rank's share of the rows of the reduction: 7 rows over 3 ranks are 3, 2 and 2."""
        how = op, prescale_factor, postscale_factor
        return self._compressed(Reducescatter, (tensor,), compression, name, process_set, how)[0]

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: int = _AVERAGE,
        process_set: ProcessSet = everyone,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        how = op, prescale_factor, postscale_factor, "", True
        return self._start(Reducescatter, (tensor,), name, process_set, how, _ONLY)

    def grouped_reducescatter(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        compression: Any = Compressor,
        op: int = _AVERAGE,
        process_set: ProcessSet = everyone,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        how = op, prescale_factor, postscale_factor
        return self._compressed(Reducescatter, as_list(tensors), compression, name, process_set, how)

    def grouped_reducescatter_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        op: int = _AVERAGE,
        process_set: ProcessSet = everyone,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        how = op, prescale_factor, postscale_factor
        return self._start(Reducescatter, as_list(tensors), name, process_set, how, list)

    def send(self, tensor: T, dest: int, name: str | None = None) -> None:
        """Return once rank `dest` has called recv(). Unnamed messages arrive in order."""
        synchronize(self._message(tensor, dest, name, sending=True, wake=False))

    def send_async(self, tensor: T, dest: int, name: str | None = None) -> int:
        return self._message(tensor, dest, name, sending=True, wake=True)

    def recv(self, tensor: T, source: int, name: str | None = None) -> T:
        """Fill `tensor` with what rank `source` sends, which must have its shape and dtype."""
        synchronize(self._message(tensor, source, name, sending=False, wake=False))
        return tensor

    def recv_async(self, tensor: T, source: int, name: str | None = None) -> int:
        return self._message(tensor, source, name, sending=False, wake=True)

    def _message(self, tensor: T, peer: int, name: str | None, sending: bool, wake: bool) -> int:
        pair, sender, receiver = channel(peer, sending)
        request = self._request(Message, (tensor,), name, pair.coordinator, (sender,))
        name = f"#{pair.next_number(sender)}" if name is None else name
        request.coordinator, request.pick = pair.coordinator, _ONLY
        return submit(request, f"{name} from rank {sender} to rank {receiver}", wake)

    def _compressed(
        self,
        kind: Kind,
        tensors: Sequence[T],
        compression: Any,
        name: str | None,
        process_set: ProcessSet,
        how: Arguments,
    ) -> list[T]:
        if compression is Compressor:
            return self._run(kind, tensors, name, process_set, how)
        return compressed(
            lambda each, wire: self._run(kind, each, name, process_set, (*how, wire)), tensors, compression
        )

    def _run(
        self, kind: Kind, tensors: Sequence[T], name: str | None, process_set: ProcessSet, how: Arguments
    ) -> list[T]:
        coordinator = process_set.coordinator()
        request = self._request(kind, tensors, name, coordinator, how)
        coordinator.run(request, name, depth=3)
        return self._attach(self, tensors, request, process_set) if self._attach else request.result

    def _start(
        self,
        kind: Kind,
        tensors: Sequence[T],
        name: str | None,
        process_set: ProcessSet,
        how: Arguments,
        pick: Callable[[list[T]], Any],
    ) -> int:
        coordinator = process_set.coordinator()
        request = self._request(kind, tensors, name, coordinator, how)
        request.coordinator, request.pick = coordinator, pick
        return submit(request, name, depth=3)

    def _start_allreduce(self, tensor: T, name: str | None, process_set: ProcessSet, how: Arguments) -> int:
        try:
            spare = process_set.coordinator().spares.pop(name, None)
            renewed = spare is not None and spare.renew(self._framework, tensor, how)
        except (TypeError, ValueError):  # It is raised again below, in better words.
            renewed = False
        if renewed:
            return submit(spare, name, True, 3)
        return self._start(RecurringAllreduce, (tensor,), name, process_set, how, _ONLY)

    def _request(
        self, kind: Kind, tensors: Sequence[T], name: str | None, coordinator: Coordinator, how: Arguments
    ) -> TensorRequest:
        try:
            return kind(self._framework, coordinator.group, tensors, *how)
        except (TypeError, ValueError) as error:
            subject = kind.collective + ("" if name is None else f" {name!r}")
            error.args = (f"{subject} on rank {coordinator.group.job_rank}: {error}",)
            raise


def resolve_op(op: int | None, average: bool | None) -> int:
    if average is None:
        return _AVERAGE if op is None else op
    if op is not None:
        raise ValueError("Pass op or average, not both: average=True is op=Average, and False is op=Sum.")
    warnings.warn("Pass op=Average or op=Sum instead of average.", DeprecationWarning, stacklevel=3)
    return _AVERAGE if average else ReduceOp.Sum


def as_list(tensors: Iterable[T]) -> list[T]:
    if hasattr(tensors, "shape"):
        raise TypeError("A grouped collective takes a list of tensors, not one tensor. Pass [tensor].")
    return list(tensors)
