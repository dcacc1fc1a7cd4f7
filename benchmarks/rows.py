"""What is compared, and the targets. A new row is one more entry here."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from benchmarks.collectives import Collective
from benchmarks.models import Encoder, ManySmall, resnet_shapes
from benchmarks.names import GLOO, HOOK, HOROVOD, LIBRARIES, MIRRORED, MPI4PY, OURS, ZERO
from benchmarks.training import KerasStep, Recipe, TrainingLoop, TrainingStep
from benchmarks.workloads import Workload

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
GIGABIT_TCP = 1e9 / 8 * 1448 / 1514  # Bytes per second, after Ethernet, IP and TCP headers.


@dataclass(frozen=True)
class Layout:
    hosts: int
    ranks_per_host: int

    @property
    def ranks(self) -> int:
        return self.hosts * self.ranks_per_host


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    workload: Workload
    targets: Mapping[str, float] = field(default_factory=dict)  # How many times faster than each peer.
    seconds: float = 0.4  # Spent on samples, per launch and way.
    layout: Layout = Layout(hosts=1, ranks_per_host=2)
    traffic_limit: float | None = None  # Bytes leaving a host, over the least that an allreduce can send.
    state_limit: float | None = None  # The largest rank's share of the optimizer's state.
    libraries: Collection[str] = LIBRARIES
    warm_up: int = 2  # Samples. DDP lays out its buckets again on the second step.
    fewest: int = 5
    patience: float = 90  # Seconds for one sample, after which a launch counts as hung.

    @property
    def our_limit(self) -> float | None:
        return self.traffic_limit or self.state_limit


def _allreduce(size: int, calls: int = 1) -> Collective:
    return Collective("allreduce_", [size] * calls)


ONE_HOST = [
    Row("4B", "blocking allreduce, 4 B", _allreduce(4, calls=50), {HOROVOD: 40, GLOO: 8}, seconds=0.2),
    Row(
        "64KiB",
        "blocking allreduce, 64 KiB",
        _allreduce(64 * KIB, calls=10),
        {HOROVOD: 10, GLOO: 8},
        seconds=0.2,
    ),
    Row("1MiB", "blocking allreduce, 1 MiB", _allreduce(MIB), {HOROVOD: 4, GLOO: 4}, seconds=0.2),
    Row(
        "16MiB",
        "blocking allreduce, 16 MiB",
        _allreduce(16 * MIB),
        {HOROVOD: 3, GLOO: 3, MPI4PY: 1.5},
    ),
    Row("64MiB", "blocking allreduce, 64 MiB", _allreduce(64 * MIB), {HOROVOD: 3, GLOO: 3, MPI4PY: 2}),
    *(
        Row(
            f"64MiB-np{ranks}",
            f"blocking allreduce, 64 MiB, {ranks} ranks",
            _allreduce(64 * MIB),
            {GLOO: 2, MPI4PY: 2},
            layout=Layout(1, ranks),
            libraries=[OURS, GLOO, MPI4PY],
        )
        for ranks in (4, 8)
    ),
    *(
        Row(
            f"{function}-{size}MiB",
            f"{function}, {size} MiB per rank, {'in place' if function.endswith('_') else 'to a new tensor'}",
            Collective(function, [size * MIB]),
            {HOROVOD: 2, MPI4PY: 1},
            seconds=0.2,
        )
        for function in ("allgather", "broadcast", "broadcast_", "alltoall", "reducescatter")
        for size in (8, 64)
    ),
    Row(
        "tiny",
        "1,000 allreduces of 384 B, async",
        Collective("allreduce_async_", [384] * 1000),
        {HOROVOD: 2},
    ),
    Row(
        "resnet50",
        "ResNet-50's 161 gradients, async",
        Collective("allreduce_async_", [4 * math.prod(shape) for shape in resnet_shapes((3, 4, 6, 3))]),
        {HOROVOD: 4, GLOO: 4, MPI4PY: 1.5},
    ),
    Row(
        "encoder",
        "added to a step, 14M-parameter encoder",
        TrainingStep(Encoder),
        {HOROVOD: 3, GLOO: 3},
        seconds=3,
    ),
    Row(
        "small",
        "added to a step, 400 small parameters",
        TrainingStep(ManySmall),
        {HOROVOD: 3, GLOO: 2},
        seconds=1,
    ),
    Row(
        "adamw",
        "whole AdamW step, 14M-parameter encoder, sharded",
        TrainingLoop(Encoder, Recipe(adamw=True, shard=True)),
        {HOROVOD: 2, GLOO: 2, ZERO: 1.5},
        state_limit=1.1 / 2,
        warm_up=1,
        fewest=3,
    ),
    Row(
        "adamw-fused",
        "the same step with fused=True",
        TrainingLoop(Encoder, Recipe(adamw=True, fused=True, shard=True)),
        warm_up=1,
        fewest=3,
    ),
    *(
        Row(
            f"{way}-{size}",
            f"added to a {step} step, {model}",
            KerasStep(blocks, widths, fit=way == "fit"),
            {HOROVOD: 3} if way == "fit" else {HOROVOD: 3, MIRRORED: 2},
            seconds=1 if (way, size) == ("tape", "small") else 2,
            # Keras 3's fit() fails on MultiWorkerMirroredStrategy's per-replica batches.
            libraries=[OURS, HOROVOD] if way == "fit" else LIBRARIES,
            warm_up=1 if way == "fit" else 2,
        )
        for way, step in (("tape", "tf.function"), ("fit", "Keras fit"))
        for size, model, blocks, widths in (
            ("large", "14M parameters", 12, (1536, 384)),
            ("small", "400 small variables", 200, (32,)),
        )
    ),
]

CLUSTER = [
    Row("4B", "4 B, 2 hosts", _allreduce(4, calls=50), {HOROVOD: 8, GLOO: 2}, layout=Layout(2, 1)),
    Row(
        "16MiB",
        "16 MiB, 2 hosts",
        _allreduce(16 * MIB),
        {HOROVOD: 0.95, GLOO: 0.95, MPI4PY: 0.95},
        layout=Layout(2, 1),
    ),
    Row(
        "2x2",
        "16 MiB, 2 hosts of 2 ranks",
        _allreduce(16 * MIB),
        {HOROVOD: 2, GLOO: 1.3, MPI4PY: 1},
        seconds=1.5,
        layout=Layout(2, 2),
        traffic_limit=1.08,
    ),
    Row(
        "3x2",
        "16 MiB, 3 hosts of 2 ranks",
        _allreduce(16 * MIB),
        layout=Layout(3, 2),
        traffic_limit=1.08,
        libraries=[OURS],
    ),
    Row(
        "step",
        "whole step, 14M-parameter encoder, 2 hosts",
        TrainingStep(Encoder, whole=True, balanced_at=GIGABIT_TCP),
        {GLOO: 1.1},
        layout=Layout(2, 1),
    ),
    *(
        Row(
            name,
            f"whole step bound by transfer, {title}, 2 hosts",
            TrainingLoop(Encoder, Recipe(compression=name), steps=3),
            targets,
            layout=Layout(2, 1),
            libraries=[OURS, GLOO],
            warm_up=1,
            fewest=2,
            seconds=1,
        )
        for name, title, targets in (
            ("bf16", "bf16", {GLOO: 1.7, HOOK: 1}),
            ("powersgd", "PowerSGD of rank 4", {GLOO: 3, HOOK: 1.2}),
        )
    ),
]
