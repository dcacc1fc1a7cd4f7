"""One thin adapter per library. Where a library has several ways to do a job, all run and the best counts."""

from __future__ import annotations

import abc
import functools
import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Callable

import torch
from torch import nn
from torch.optim import Optimizer

NamedTensors = Mapping[str, torch.Tensor]
SumAll = Callable[[NamedTensors], None]
Distribute = Callable[[nn.Module, Optimizer], tuple[nn.Module, Optimizer]]

OURS, HOROVOD, GLOO, MPI4PY, MIRRORED = "ringreduce", "horovod", "gloo", "mpi4py", "mirrored"
TITLES = {
    OURS: "ringreduce",
    HOROVOD: "Horovod",
    GLOO: "gloo / DDP",
    MPI4PY: "bare mpi4py",
    MIRRORED: "MultiWorkerMirrored",
}
TORCH, TENSORFLOW = "torch", "tensorflow"
FRAMEWORKS = {TORCH: (OURS, HOROVOD, GLOO, MPI4PY), TENSORFLOW: (OURS, HOROVOD, MIRRORED)}


class Library(abc.ABC):
    @abc.abstractmethod
    def sum_in_turn(self, tensors: NamedTensors) -> None:
        """One blocking in-place allreduce after another."""

    @abc.abstractmethod
    def ways_to_sum_all(self) -> dict[str, SumAll]:
        """In-place allreduces that may overlap or be fused."""

    @abc.abstractmethod
    def ways_to_train(self) -> dict[str, Distribute]:
        """Wrappers that average a model's gradients."""


class HorovodApi(Library):
    """Horovod and ringreduce get the very same calls. Tensors are named, as Horovod's cache needs."""

    def __init__(self, module: str) -> None:
        self._hvd: Any = importlib.import_module(module)
        self._hvd.init()

    def sum_in_turn(self, tensors: NamedTensors) -> None:
        for name, tensor in tensors.items():
            self._hvd.allreduce_(tensor, name=name, op=self._hvd.Sum)

    def ways_to_sum_all(self) -> dict[str, SumAll]:
        return {"": self._sum_async}

    def ways_to_train(self) -> dict[str, Distribute]:
        return {"": self._distribute}

    def _sum_async(self, tensors: NamedTensors) -> None:
        hvd = self._hvd
        for handle in [
            hvd.allreduce_async_(tensor, name=name, op=hvd.Sum) for name, tensor in tensors.items()
        ]:
            hvd.synchronize(handle)

    def _distribute(self, model: nn.Module, optimizer: Optimizer) -> tuple[nn.Module, Optimizer]:
        return model, self._hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())


class Gloo(Library):
    def __init__(self, scratch: Path) -> None:
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        meeting_place = (scratch / "gloo-store").as_uri()
        torch.distributed.init_process_group("gloo", meeting_place, rank=world.rank, world_size=world.size)

    def sum_in_turn(self, tensors: NamedTensors) -> None:
        for tensor in tensors.values():
            torch.distributed.all_reduce(tensor)

    def ways_to_sum_all(self) -> dict[str, SumAll]:
        return {"": self._sum_async}

    def ways_to_train(self) -> dict[str, Distribute]:
        return {
            "default DDP": self._distribute,
            "gradient_as_bucket_view": functools.partial(self._distribute, gradient_as_bucket_view=True),
        }

    def _sum_async(self, tensors: NamedTensors) -> None:
        for work in [torch.distributed.all_reduce(tensor, async_op=True) for tensor in tensors.values()]:
            work.wait()

    def _distribute(
        self, model: nn.Module, optimizer: Optimizer, **options: Any
    ) -> tuple[nn.Module, Optimizer]:
        return nn.parallel.DistributedDataParallel(model, **options), optimizer


class Mpi4py(Library):
    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi = MPI

    def sum_in_turn(self, tensors: NamedTensors) -> None:
        for tensor in tensors.values():
            self._mpi.COMM_WORLD.Allreduce(self._mpi.IN_PLACE, tensor.numpy())

    def ways_to_sum_all(self) -> dict[str, SumAll]:
        return {"Allreduce": self.sum_in_turn, "Iallreduce": self._sum_async}

    def ways_to_train(self) -> dict[str, Distribute]:
        return {}

    def _sum_async(self, tensors: NamedTensors) -> None:
        mpi = self._mpi
        mpi.Request.Waitall([mpi.COMM_WORLD.Iallreduce(mpi.IN_PLACE, t.numpy()) for t in tensors.values()])


def start(name: str, framework: str, threads: int, scratch: Path) -> Any:
    """Initialise a library on this rank. `scratch` is an empty folder that all ranks see."""
    torch.set_num_threads(threads)
    if framework == TENSORFLOW:
        from benchmarks import tensorflow_steps

        return tensorflow_steps.start(name, threads)
    if name == GLOO:
        return Gloo(scratch)
    if name == MPI4PY:
        return Mpi4py()
    return HorovodApi(f"{name}.torch")
