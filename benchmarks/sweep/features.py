"""What is built on the collectives, through PyTorch."""

from __future__ import annotations

import abc
import functools
import itertools
import time
import warnings
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np
import torch
from torch import distributed as dist
from torch import nn

from benchmarks.collectives import ROOT
from benchmarks.models import Model
from benchmarks.names import GLOO, OURS, Way
from benchmarks.team import Team
from benchmarks.workloads import Samples, Workload

Function = Callable[..., Any]


class Feature(Workload):
    ours_alone = False

    def ways(self, library: Any, team: Team) -> dict[Way, Samples]:
        if self.ours_alone and library.name != OURS:
            return {}
        ways = self.gloo(team) if library.name == GLOO else {"": self.horovod_api(library.hvd)}
        return {name: self.samples(way, team) for name, way in ways.items()}

    @abc.abstractmethod
    def horovod_api(self, hvd: Any) -> Function: ...

    def gloo(self, team: Team) -> dict[Way, Function]:
        return {}

    @abc.abstractmethod
    def samples(self, function: Function, team: Team) -> Samples: ...


def _sample(
    team: Team, function: Function, inputs: list[Any], right: Callable[[Any], bool]
) -> dict[str, float]:
    """The time of one of several calls in a row, each of which must give the right result."""
    seconds, results = team.time_result(lambda: [function(each) for each in inputs])
    team.check(all(map(right, results)), "a wrong result")
    return {"seconds": seconds / len(inputs)}


def _random(seed: int, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-4, atol=1e-4)


@dataclass(frozen=True)
class Barrier(Feature):
    calls: int = 10

    def horovod_api(self, hvd: Any) -> Function:
        return hvd.barrier

    def gloo(self, team: Team) -> dict[Way, Function]:
        return {"": dist.barrier}

    def samples(self, function: Function, team: Team) -> Samples:
        def passage() -> tuple[float, float]:
            came = time.monotonic()  # One clock serves all ranks of a host.
            function()
            return came, time.monotonic()

        while True:
            seconds, passages = team.time_result(lambda: [passage() for _ in range(self.calls)])
            early = [left < team.largest(came) for came, left in passages]
            team.check(not any(early), "through a barrier before all had come")
            yield {"seconds": seconds / self.calls}


OBJECTS: dict[str, Callable[[int], Any]] = {
    "small": lambda seed: {"epoch": seed, "loss": 0.25, "name": "run"},
    "bytes-5MB": lambda seed: bytes([seed]) * 5_000_001,
    "array-5MB": lambda seed: [np.full(1_250_001, seed, np.float32)],
    "20000-pieces": lambda seed: [{"id": seed + index, "text": f"row {index}"} for index in range(20_000)],
    "1000-arrays": lambda seed: [np.full(97, seed + index, np.float32) for index in range(1000)],
}


def _same(found: Any, expected: Any) -> bool:
    if isinstance(expected, list) and isinstance(expected[0], np.ndarray):
        return len(found) == len(expected) and all(map(np.array_equal, found, expected))
    return bool(found == expected)


@dataclass(frozen=True)
class Objects(Feature):
    function: str  # broadcast_object or allgather_object.
    content: str

    def horovod_api(self, hvd: Any) -> Function:
        return getattr(hvd, self.function)

    def gloo(self, team: Team) -> dict[Way, Function]:
        def broadcast_object(own: Any) -> Any:
            box = [own]
            dist.broadcast_object_list(box, ROOT)
            return box[0]

        def allgather_object(own: Any) -> Any:
            box = [None] * team.size
            dist.all_gather_object(box, own)
            return box

        return {"": broadcast_object if self.function == "broadcast_object" else allgather_object}

    def samples(self, function: Function, team: Team) -> Samples:
        objects = [OBJECTS[self.content](rank) for rank in range(team.size)]

        def right(result: Any) -> bool:
            if self.function == "broadcast_object":
                return _same(result, objects[ROOT])
            return len(result) == team.size and all(map(_same, result, objects))

        while True:
            yield _sample(
                team, function, [objects[team.rank]] * (10 if self.content == "small" else 1), right
            )


@dataclass(frozen=True)
class SparseAllreduce(Feature):
    """`rows` of a table of 50,021 x 64 per rank, in no order and some twice, as an embedding's gradient."""

    rows: int

    def horovod_api(self, hvd: Any) -> Function:
        return lambda tensor: hvd.sparse_allreduce_async(tensor, name=f"sparse.{self.rows}", op=hvd.Sum)()

    def gloo(self, team: Team) -> dict[Way, Function]:
        def allreduce(tensor: torch.Tensor) -> torch.Tensor:
            dist.all_reduce(tensor)
            return tensor

        return {"": allreduce}

    def samples(self, function: Function, team: Team) -> Samples:
        def gradient(rank: int) -> torch.Tensor:
            indices = (_random(rank, 1, self.rows) * 1e6).long() % 50_021
            values = _random(rank, self.rows, 64)
            return torch.sparse_coo_tensor(indices, values, (50_021, 64), check_invariants=False)

        expected = functools.reduce(torch.add, map(gradient, range(team.size))).coalesce()

        def right(result: torch.Tensor) -> bool:
            result = result.coalesce()
            return torch.equal(result.indices(), expected.indices()) and _close(
                result.values(), expected.values()
            )

        own = gradient(team.rank)
        while True:
            yield _sample(team, function, [own.clone()], right)


@dataclass(frozen=True)
class Adasum(Feature):
    """Of a power of two of ranks."""

    elements: int

    def horovod_api(self, hvd: Any) -> Function:
        return functools.partial(hvd.allreduce, name=f"adasum.{self.elements}", op=hvd.Adasum)

    def samples(self, function: Function, team: Team) -> Samples:
        def pair(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            return (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b

        terms = [_random(rank, self.elements).double() + 1 for rank in range(team.size)]
        own = terms[team.rank].float()
        while len(terms) > 1:
            terms = list(map(pair, terms[::2], terms[1::2]))
        right = functools.partial(_close, expected=terms[0].float())
        while True:
            yield _sample(team, function, [own], right)


@dataclass(frozen=True)
class Autograd(Feature):
    """Forward and backward through a collective."""

    function: str
    elements: int

    def horovod_api(self, hvd: Any) -> Function:
        options = {"op": hvd.Sum} if self.function == "allreduce" else {}
        return functools.partial(
            getattr(hvd, self.function), name=f"{self.function}.{self.elements}", **options
        )

    def gloo(self, team: Team) -> dict[Way, Function]:
        from torch.distributed.nn import functional

        warnings.filterwarnings("ignore", module="torch.distributed.nn")
        ways = {
            "allreduce": functional.all_reduce,
            # Horovod's gradient of an allgather is the ranks' mean, and PyTorch's their sum.
            "allgather": lambda tensor: torch.cat(functional.all_gather(_Divide.apply(tensor, team.size))),
            "alltoall": lambda tensor: functional.all_to_all_single(torch.empty_like(tensor), tensor),
        }
        return {"": ways[self.function]}

    def samples(self, function: Function, team: Team) -> Samples:
        def on_rank(tensors: list[torch.Tensor], function: str) -> torch.Tensor:
            if function == "alltoall":
                return torch.cat([each.chunk(team.size)[team.rank] for each in tensors])
            return torch.cat(tensors) if function == "allgather" else torch.stack(tensors).sum(0)

        inputs = [_random(rank, self.elements) for rank in range(team.size)]
        output = on_rank(inputs, self.function)
        upstream = [_random(100 + rank, len(output)) for rank in range(team.size)]
        if self.function == "allgather":
            gradient = on_rank(upstream, "allreduce").chunk(team.size)[team.rank] / team.size
        else:
            gradient = on_rank(upstream, self.function)

        def there_and_back(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            result = function(tensor)
            return result.detach(), torch.autograd.grad(result, tensor, upstream[team.rank])[0]

        own = inputs[team.rank].requires_grad_()
        while True:
            yield _sample(
                team, there_and_back, [own], lambda both: all(map(_close, both, (output, gradient)))
            )


class _Divide(torch.autograd.Function):
    """Divides the gradient only."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, divisor: int) -> torch.Tensor:
        context.divisor = divisor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient / context.divisor, None


@dataclass(frozen=True)
class SyncBatchNorm(Feature):
    """Forward and backward. The peers' need a GPU, so only a plain batch norm is timed beside it."""

    shape: tuple[int, ...]
    ours_alone = True

    def horovod_api(self, hvd: Any) -> Function:
        return hvd.SyncBatchNorm(self.shape[1])

    def samples(self, function: Function, team: Team) -> Samples:
        def there_and_back(norm: Function, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            result = norm(tensors[0].requires_grad_())
            return [result.detach(), torch.autograd.grad(result, tensors[0], tensors[1])[0]]

        def own_part(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            return [each.detach().chunk(team.size)[team.rank] for each in tensors]

        plain = (nn.BatchNorm2d if len(self.shape) == 4 else nn.BatchNorm1d)(self.shape[1])
        whole = [_random(seed, team.size * self.shape[0], *self.shape[1:]) for seed in (0, 1)]
        own, expected = own_part(whole), own_part(there_and_back(plain, whole))
        synchronized = functools.partial(there_and_back, function)
        while True:
            sample = _sample(team, synchronized, [own], lambda both: all(map(_close, both, expected)))
            yield sample | {"plain": team.time(functools.partial(there_and_back, plain, own))}


@dataclass(frozen=True)
class BroadcastState(Feature):
    """A model's parameters and buffers, or the state of its AdamW."""

    function: str  # broadcast_parameters or broadcast_optimizer_state.
    model: type[Model]

    def horovod_api(self, hvd: Any) -> Function:
        if self.function == "broadcast_parameters":
            return lambda model: hvd.broadcast_parameters(model.state_dict(), ROOT)
        return lambda optimizer: hvd.broadcast_optimizer_state(optimizer, ROOT)

    def gloo(self, team: Team) -> dict[Way, Function]:
        def each(owner: Any) -> None:
            for pending in [dist.broadcast(tensor, ROOT, async_op=True) for tensor in _state(owner)]:
                pending.wait()

        def coalesced(owner: Any) -> None:
            dist._broadcast_coalesced(dist.group.WORLD, _state(owner), 250 << 20, ROOT)

        return {"a broadcast each": each, "coalesced, as in DDP": coalesced}

    def samples(self, function: Function, team: Team) -> Samples:
        owner: Any = self.model()
        if self.function == "broadcast_optimizer_state":
            for parameter in owner.parameters():
                parameter.grad = torch.ones_like(parameter)
            owner = torch.optim.AdamW(owner.parameters())
            owner.step()
        for number in itertools.count(1):
            for index, tensor in enumerate(_state(owner), number):
                tensor.fill_(index if team.rank == ROOT else -1)
            seconds = team.time(functools.partial(function, owner))
            wrong = [
                each for index, each in enumerate(_state(owner), number) if (each.numpy() != index).any()
            ]
            team.check(not wrong, "other values than the root's")
            yield {"seconds": seconds}


def _state(owner: Any) -> list[torch.Tensor]:
    if isinstance(owner, nn.Module):
        return list(owner.state_dict().values())
    return [state[key] for state in owner.state.values() for key in sorted(state)]
