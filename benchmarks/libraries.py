"""One thin adapter per library. Where a library has several ways to do a job, all run and the best counts."""

from __future__ import annotations

import functools
import importlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import distributed as dist
from torch import nn
from torch.optim import Optimizer

from benchmarks import calls, interfaces
from benchmarks.collectives import Collective
from benchmarks.interfaces import Call, Interface
from benchmarks.names import GLOO, HOOK, HOROVOD, MPI4PY, OURS, TENSORFLOW, TORCH, ZERO, Way
from benchmarks.team import Team
from benchmarks.training import CAN_FUSE, POWERSGD_RANK, POWERSGD_START, Distribute, Recipe


class Library:
    name: str

    def interface(self, name: str, team: Team) -> Interface | None:
        return None if name == "cupy" else Interface()

    def ways_to_call(self, work: Collective, interface: Interface) -> dict[Way, Call]:
        """Empty if the library does not have it."""
        return {}

    def ways_to_train(self, recipe: Recipe) -> dict[Way, Distribute]:
        return {}


class HorovodApi(Library):
    def __init__(self, name: str, members: tuple[int, ...]) -> None:
        self.name = name
        self.hvd: Any = importlib.import_module(f"{name}.torch")
        self._options = {"process_set": self.hvd.ProcessSet(list(members))} if members else {}
        self.hvd.init(process_sets=list(self._options.values()) or None)

    def interface(self, name: str, team: Team) -> Interface | None:
        if self.name == HOROVOD or name == "torch":
            return None if name == "cupy" else Interface(self.hvd)
        arrays = importlib.import_module(OURS)
        return interfaces.CuPy(arrays, team.rank) if name == "cupy" else interfaces.NumPy(arrays)

    def ways_to_call(self, work: Collective, interface: Interface) -> dict[Way, Call]:
        reducible = work.dtype not in ("bfloat16", "bool", "int8", "uint8") or work.kind not in calls.REDUCING
        if self.name == HOROVOD and not (reducible and hasattr(self.hvd, work.function)):
            return {}
        call = calls.horovod_api(work, interface.api, dict(self._options))
        return {"": calls.through_copies(work, call) if self.name == HOROVOD else call}

    def ways_to_train(self, recipe: Recipe) -> dict[Way, Distribute]:
        way = "its PyTorch cannot fuse" if recipe.fused and not CAN_FUSE else ""
        return {way: functools.partial(self._distribute, recipe)}

    def _distribute(self, recipe: Recipe, model: nn.Module) -> tuple[nn.Module, Optimizer]:
        options: dict[str, Any] = {"backward_passes_per_step": recipe.passes}
        if recipe.shard and self.name == OURS:
            options["shard"] = True
        if recipe.compression == "powersgd":
            options["compression"] = self.hvd.Compression.powersgd(
                rank=POWERSGD_RANK, start_step=POWERSGD_START
            )
        elif recipe.compression:
            options["compression"] = getattr(self.hvd.Compression, recipe.compression)
        named = model.named_parameters()
        return model, self.hvd.DistributedOptimizer(recipe.optimizer(model), named, **options)


class Gloo(Library):
    name = GLOO

    def __init__(self, scratch: Path, members: tuple[int, ...] = ()) -> None:
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        meeting_place = (scratch / "gloo-store").as_uri()
        dist.init_process_group("gloo", meeting_place, rank=world.rank, world_size=world.size)
        self._group = dist.new_group(list(members)) if members else None

    def interface(self, name: str, team: Team) -> Interface | None:
        if name == "cupy":
            return interfaces.CuPy(None, team.rank) if torch.cuda.is_available() else None
        return Interface()

    def ways_to_call(self, work: Collective, interface: Interface) -> dict[Way, Call]:
        return calls.GlooCalls(work, self._group).ways()

    def ways_to_train(self, recipe: Recipe) -> dict[Way, Distribute]:
        way = functools.partial(functools.partial, self._distribute, recipe)
        ways: dict[Way, Distribute] = {"default DDP": way(), "gradient_as_bucket_view": way(views=True)}
        if recipe.shard:
            ways[ZERO, "default"] = way(zero=True)
            ways[ZERO, "bucket views"] = way(zero=True, views=True)
        if recipe.compression == "powersgd":
            # With several buckets its callbacks start collectives in no fixed order, which breaks gloo.
            one_bucket = functools.partial(way, views=True, bucket_cap_mb=1024)
            ways[HOOK, "powerSGD_hook, one bucket"] = one_bucket(hook=_powersgd_hook(batch=False))
            ways[HOOK, "powerSGD_hook, one bucket, shapes batched"] = one_bucket(hook=_powersgd_hook(True))
        elif recipe.compression:
            name, hook = f"{recipe.compression}_compress_hook", _cast_hook(recipe.compression)
            ways[HOOK, f"{name}, wrapped"] = way(hook=hook)
            ways[HOOK, f"{name}, wrapped, bucket views"] = way(hook=hook, views=True)
        return ways

    def _distribute(
        self,
        recipe: Recipe,
        model: nn.Module,
        views: bool = False,
        zero: bool = False,
        hook: tuple[Any, Any] | None = None,
        **options: Any,
    ) -> tuple[nn.Module, Optimizer]:
        # The others do not send buffers on every step either.
        wrapped = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=views, broadcast_buffers=False, **options
        )
        if hook:
            wrapped.register_comm_hook(*hook)
        if not zero:
            return wrapped, recipe.optimizer(model)
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return wrapped, ZeroRedundancyOptimizer(
            model.parameters(), recipe.kind, parameters_as_bucket_view=views, **recipe.arguments
        )


def _cast_hook(dtype: str) -> tuple[Any, Any]:
    """The stock hook under another name: DDP refuses bf16_compress_hook by its name unless it has NCCL."""
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    stock = getattr(default_hooks, f"{dtype}_compress_hook")
    return None, lambda state, bucket: stock(state, bucket)


def _powersgd_hook(batch: bool) -> tuple[Any, Any]:
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

    return PowerSGDState(
        None, POWERSGD_RANK, POWERSGD_START, batch_tensors_with_same_shape=batch
    ), powerSGD_hook


class Mpi4py(Library):
    name = MPI4PY

    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi = MPI

    def ways_to_call(self, work: Collective, interface: Interface) -> dict[Way, Call]:
        return calls.mpi4py_ways(work, self._mpi)


def start(name: str, framework: str, members: tuple[int, ...], threads: int, scratch: Path) -> Any:
    """Initialise a library on this rank. `scratch` is an empty folder that all ranks see."""
    torch.set_num_threads(threads)
    if framework == TORCH:
        if name == GLOO:
            return Gloo(scratch, members)
        return Mpi4py() if name == MPI4PY else HorovodApi(name, members)
    os.environ["KERAS_BACKEND"] = framework.removeprefix("keras_")
    if framework == TENSORFLOW:
        from benchmarks import tensorflow_steps

        return tensorflow_steps.start(name, threads)
    from benchmarks import keras_steps

    if name == OURS:
        return keras_steps.Ours()
    Gloo(scratch)
    return keras_steps.Ddp()
