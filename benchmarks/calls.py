"""How each library does a Collective. Where a peer lacks a form, it gets what its users would write."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import numpy as np
import torch
from torch import distributed as dist

from benchmarks.collectives import ROOT, Collective
from benchmarks.interfaces import Call
from benchmarks.names import REUSED, Way

REDUCING = ("allreduce", "reducescatter", "reduce")


def horovod_api(work: Collective, hvd: Any, options: dict[str, Any]) -> Call:
    """Horovod and ringreduce get the very same calls. Tensors are named, as Horovod's cache needs."""
    label = f"{work.function}.{len(work.sizes)}.{work.sizes[0]}.{work.dtype}.{work.op}.{work.interface}"
    names = [f"{label}.{index}" for index in range(len(work.sizes))]
    function = getattr(hvd, work.function)
    if work.kind in REDUCING:
        options["op"] = getattr(hvd, work.op)
    if work.prescale != 1:
        options["prescale_factor"] = work.prescale
    if work.kind in ("broadcast", "gather", "reduce"):
        options["root_rank"] = ROOT
    if work.kind == "alltoall" and work.uneven:
        rows = work.shape(work.sizes[0], hvd.rank(), hvd.size())[0]
        options["splits"] = torch.tensor(work.splits(rows, hvd.size()), dtype=torch.int32)
    if work.kind == "send":
        receive = getattr(hvd, work.function.replace("send", "recv"))
        function, options = (function, {"dest": 1}) if hvd.rank() == 0 else (receive, {"source": 0})
    function = functools.partial(function, **options)

    def call(tensors: list[Any]) -> list[Any]:
        if work.grouped:
            results = function(tensors, name=label)
            return results if work.blocking else hvd.synchronize(results)
        results = [function(tensor, name=name) for name, tensor in zip(names, tensors)]
        return results if work.blocking else [hvd.synchronize(handle) for handle in results]

    if work.kind == "alltoall":
        return lambda tensors: [
            each[0] if isinstance(each, (tuple, list)) else each for each in call(tensors)
        ]
    return call


def through_copies(work: Collective, call: Call) -> Call:
    """For a library that needs contiguous tensors."""

    def copying(tensors: list[Any]) -> list[Any]:
        results = call([tensor.contiguous() for tensor in tensors])
        return list(map(torch.Tensor.copy_, tensors, results)) if work.in_place else results

    return copying if work.strides else call


class GlooCalls:
    """Each method starts one collective, and returns its result and what to wait for."""

    def __init__(self, work: Collective, group: Any) -> None:
        self._work, self._group = work, group
        self._how = {"group": group, "async_op": not work.in_turn}
        self._op = getattr(dist.ReduceOp, "SUM" if work.op == "Average" else work.op.upper())
        self._rank, self._ranks = dist.get_rank(group), dist.get_world_size(group)

    def ways(self) -> dict[Way, Call]:
        work = self._work
        ways: dict[Way, Call] = {"": self._each(getattr(self, f"_{work.kind}"))}
        if work.kind == "reducescatter":
            if work.shape(work.sizes[0], 0, 1)[0] % self._ranks:
                ways.clear()  # It takes equal shares only.
            ways["all_reduce and a slice"] = self._each(self._slice_of_allreduce)
        if work.kind == "allreduce" and work.grouped:
            ways["all_reduce_coalesced"] = self._coalesced
        if work.in_place and work.strides != "sliced":  # It works on the memory as it lies.
            return ways
        return {name: through_copies(work, way) for name, way in ways.items()}

    def _each(self, start: Callable[[torch.Tensor], tuple[Any, Any]]) -> Call:
        def call(tensors: list[Any]) -> list[Any]:
            started = [start(tensor) for tensor in tensors]
            for _, pending in started:
                if pending is not None:
                    pending.wait()
            return self._averaged([result for result, _ in started])

        return call

    def _coalesced(self, tensors: list[Any]) -> list[Any]:
        results = list(map(self._scaled, tensors))
        dist.all_reduce_coalesced(results, self._op, self._group)
        return self._averaged(results)

    def _scaled(self, tensor: torch.Tensor) -> torch.Tensor:
        work = self._work
        if work.prescale != 1:
            return tensor.mul_(work.prescale) if work.in_place else tensor * work.prescale
        return tensor if work.in_place else tensor.clone()

    def _averaged(self, results: list[Any]) -> list[Any]:
        if self._work.op == "Average":
            for each in results:
                each.div_(self._ranks, rounding_mode=None if each.is_floating_point() else "trunc")
        return results

    def _allreduce(self, tensor: torch.Tensor) -> tuple[Any, Any]:
        result = self._scaled(tensor)
        return result, dist.all_reduce(result, self._op, **self._how)

    def _reduce(self, tensor: torch.Tensor) -> tuple[Any, Any]:
        result = self._scaled(tensor)
        return result, dist.reduce(result, ROOT, self._op, **self._how)

    def _broadcast(self, tensor: torch.Tensor) -> tuple[Any, Any]:
        if not self._work.in_place:
            tensor = tensor.clone() if self._rank == ROOT else torch.empty_like(tensor)
        return tensor, dist.broadcast(tensor, ROOT, **self._how)

    def _allgather(self, tensor: torch.Tensor) -> tuple[Any, Any]:
        if self._work.uneven:  # It takes equal shares only, but an alltoall does not.
            counts = self._counts([len(tensor)] * self._ranks)
            return self._exchange(tensor.repeat(self._ranks), counts, [len(tensor)] * self._ranks)
        result = tensor.new_empty((self._ranks * len(tensor), *tensor.shape[1:]))
        return result, dist.all_gather_into_tensor(result, tensor, **self._how)

    def _gather(self, tensor: torch.Tensor) -> tuple[Any, Any]:
        result = tensor.new_empty((self._ranks, *tensor.shape)) if self._rank == ROOT else None
        return result, dist.gather(tensor, None if result is None else list(result), ROOT, **self._how)

    def _alltoall(self, tensor: torch.Tensor) -> tuple[Any, Any]:
        splits = self._work.splits(len(tensor), self._ranks)
        return self._exchange(tensor, self._counts(splits) if self._work.uneven else splits, splits)

    def _counts(self, splits: list[int]) -> list[int]:
        counts = torch.empty(self._ranks, dtype=torch.int64)
        dist.all_to_all_single(counts, torch.tensor(splits), group=self._group)
        return counts.tolist()

    def _exchange(self, tensor: torch.Tensor, counts: list[int], splits: list[int]) -> tuple[Any, Any]:
        result = tensor.new_empty((sum(counts), *tensor.shape[1:]))
        return result, dist.all_to_all_single(result, tensor, counts, splits, **self._how)

    def _reducescatter(self, tensor: torch.Tensor) -> tuple[Any, Any]:
        result = tensor.new_empty((len(tensor) // self._ranks, *tensor.shape[1:]))
        return result, dist.reduce_scatter_tensor(result, tensor, self._op, **self._how)

    def _slice_of_allreduce(self, tensor: torch.Tensor) -> tuple[Any, Any]:
        result, pending = self._allreduce(tensor)
        return result.split(self._work.splits(len(tensor), self._ranks))[self._rank], pending

    def _send(self, tensor: torch.Tensor) -> tuple[Any, Any]:
        pending = dist.isend(tensor, 1) if self._rank == 0 else dist.irecv(tensor, 0)
        if self._work.blocking:
            pending.wait()
        return tensor, None if self._work.blocking else pending


def mpi4py_ways(work: Collective, mpi: Any) -> dict[Way, Call]:
    """Plain float32 sums and copies, in equal shares."""
    world = mpi.COMM_WORLD

    def in_turn(tensors: list[Any]) -> list[Any]:
        for tensor in tensors:
            world.Allreduce(mpi.IN_PLACE, tensor.numpy())
        return tensors

    def at_once(tensors: list[Any]) -> list[Any]:
        mpi.Request.Waitall([world.Iallreduce(mpi.IN_PLACE, tensor.numpy()) for tensor in tensors])
        return tensors

    def broadcast(source: Any, target: Any) -> None:
        world.Bcast(source if world.rank == ROOT else target, ROOT)
        if world.rank == ROOT and not work.in_place:
            target[:] = source

    if work.kind == "allreduce" and work.in_place:
        return {"": in_turn} if work.blocking else {"Allreduce": in_turn, "Iallreduce": at_once}
    function, growth = {
        "allgather": (world.Allgather, world.size),
        "alltoall": (world.Alltoall, 1),
        "broadcast": (broadcast, 1),
        "reducescatter": (world.Reduce_scatter_block, 1 / world.size),
    }[work.kind]

    def into(allocate: Callable[[int], torch.Tensor] | None) -> Call:
        def call(tensors: list[Any]) -> list[Any]:
            results = [allocate(math.ceil(growth * len(each))) if allocate else each for each in tensors]
            for tensor, result in zip(tensors, results):
                function(tensor.numpy(), result.numpy())
            return results

        return call

    if work.in_place:
        return {"": into(None)}
    return {
        "into torch.empty": into(torch.empty),
        "into numpy.empty": into(lambda size: torch.from_numpy(np.empty(size, np.float32))),  # Huge pages.
        (REUSED, ""): into(functools.cache(torch.empty)),
    }
