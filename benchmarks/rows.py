"""What is compared, and the targets. A new row is one more entry here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks.libraries import GLOO, HOROVOD, MIRRORED, MPI4PY
from benchmarks.models import Encoder, ManySmall, resnet_shapes
from benchmarks.workloads import Allreduce, TensorFlowStep, TrainingStep, Workload

MIB = 1 << 20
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
    with_peers: bool = True


ONE_HOST = [
    Row(
        "4B", "blocking allreduce, 4 B", Allreduce.of_bytes(4, calls=50), {HOROVOD: 40, GLOO: 8}, seconds=0.2
    ),
    Row("1MiB", "blocking allreduce, 1 MiB", Allreduce.of_bytes(MIB), {HOROVOD: 4, GLOO: 4}, seconds=0.2),
    Row(
        "16MiB",
        "blocking allreduce, 16 MiB",
        Allreduce.of_bytes(16 * MIB),
        {HOROVOD: 3, GLOO: 3, MPI4PY: 1.5},
    ),
    Row(
        "64MiB", "blocking allreduce, 64 MiB", Allreduce.of_bytes(64 * MIB), {HOROVOD: 3, GLOO: 3, MPI4PY: 2}
    ),
    Row(
        "resnet50",
        "ResNet-50's 161 gradients, async",
        Allreduce(resnet_shapes((3, 4, 6, 3)), blocking=False),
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
    *(
        Row(
            f"{way}-{size}",
            f"added to a {step} step, {model}",
            TensorFlowStep(blocks, widths, fit=way == "fit"),
            {HOROVOD: 3} if way == "fit" else {HOROVOD: 3, MIRRORED: 2},
            seconds=4,
        )
        for way, step in (("tape", "tf.function"), ("fit", "Keras fit"))
        for size, model, blocks, widths in (
            ("large", "14M parameters", 12, (1536, 384)),
            ("small", "400 small variables", 200, (32,)),
        )
    ),
]

CLUSTER = [
    Row("4B", "4 B, 2 hosts", Allreduce.of_bytes(4, calls=50), {HOROVOD: 8, GLOO: 2}, layout=Layout(2, 1)),
    Row(
        "16MiB",
        "16 MiB, 2 hosts",
        Allreduce.of_bytes(16 * MIB),
        {HOROVOD: 0.95, GLOO: 0.95, MPI4PY: 0.95},
        layout=Layout(2, 1),
    ),
    Row(
        "2x2",
        "16 MiB, 2 hosts of 2 ranks",
        Allreduce.of_bytes(16 * MIB),
        {HOROVOD: 2, GLOO: 1.3, MPI4PY: 1},
        seconds=1.5,
        layout=Layout(2, 2),
        traffic_limit=1.08,
    ),
    Row(
        "3x2",
        "16 MiB, 3 hosts of 2 ranks",
        Allreduce.of_bytes(16 * MIB),
        layout=Layout(3, 2),
        traffic_limit=1.08,
        with_peers=False,
    ),
    Row(
        "step",
        "whole step, 14M-parameter encoder, 2 hosts",
        TrainingStep(Encoder, whole=True, balanced_at=GIGABIT_TCP),
        {GLOO: 1.1},
        layout=Layout(2, 1),
    ),
]
