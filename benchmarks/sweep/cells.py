"""The sweep's cells. A name is INTERFACE.WORK[.SIZE][.VARIANT...].npRANKS, and follows from the cell.

WORK is named as in the API, so `allreduce_` is in place. SIZE is each rank's input, as `1MiB` or `161x4KiB`.
Unless a variant says otherwise, tensors are contiguous float32 and are summed.
"""

from __future__ import annotations

import re
from typing import Any

from benchmarks.collectives import Collective
from benchmarks.models import ConvNet, Embeddings, Encoder, ManySmall, Recurrent, SparseEmbeddings
from benchmarks.names import GLOO, HOROVOD, KERAS_JAX, KERAS_TORCH, OURS, TENSORFLOW
from benchmarks.rows import GIB, KIB, MIB, Layout, Row
from benchmarks.sweep import features
from benchmarks.training import KerasStep, Recipe, TrainingStep
from benchmarks.workloads import Workload

UNITS = {"B": 1, "kB": 10**3, "MB": 10**6, "KiB": KIB, "MiB": MIB, "GiB": GIB}
OUT_OF_CACHE = 50 * MIB
IN_A_ROW = 10  # Calls in a sample, where one is shorter than the ranks' skew at the start.


def cell(name: str, workload: Workload, ranks: int = 2, **sampling: Any) -> Row:
    name = f"{name}.np{ranks}"
    sampling = {"seconds": 0.05, "warm_up": 1, "fewest": 3, "patience": 15, **sampling}
    return Row(name, name, workload, layout=Layout(1, ranks), libraries=(OURS, HOROVOD, GLOO), **sampling)


def calls(interface: str, function: str, sizes: str, ranks: int = 2, **variants: Any) -> list[Row]:
    """A cell for each of the sizes, which spaces separate."""
    words = [
        value if isinstance(value, str) else f"set{''.join(map(str, value))}" if key == "members" else key
        for key, value in variants.items()
    ]
    cells = []
    for text in sizes.split():
        count, number, unit = re.fullmatch(r"(?:(\d+)x)?([\d.]+)(\w+)", text).groups()
        size = round(float(number) * UNITS[unit])
        work = Collective(function, [size] * int(count or 1), interface, **variants)
        if work.in_turn and size <= 100 * KIB and not count:
            work = Collective(function, [size] * IN_A_ROW, interface, **variants)
        large = size >= OUT_OF_CACHE
        # A virtual machine may take seconds to back memory that its guest has not used for a while.
        sampling = {"warm_up": 4, "patience": 40} if large else {"warm_up": 2}
        cells.append(cell(".".join([interface, function, text, *words]), work, ranks, **sampling))
    return cells


def step(name: str, workload: Workload, ranks: int = 2) -> Row:
    return cell(name, workload, ranks, seconds=0.4, warm_up=2, fewest=5, patience=60)


def fit(backend: str, framework: str) -> Row:
    work = KerasStep(20, (509, 127), framework=framework)
    return cell(f"keras_{backend}.fit.40-layers", work, seconds=0.5, patience=60)


COLLECTIVES = [
    # Sizes
    *calls("torch", "allreduce_", "4B 1004B 37kB 300kB 3.3MB 23MB 100MiB 1GiB"),
    *calls("torch", "allreduce", "4B 300kB 23MB 100MiB 1GiB"),
    *calls("torch", "allgather", "4B 37kB 3.3MB 50MiB 500MiB"),
    *calls("torch", "broadcast_", "4B 37kB 3.3MB 100MiB 1GiB"),
    *calls("torch", "broadcast", "300kB 23MB"),
    *calls("torch", "alltoall", "8B 37kB 3.3MB 50MiB 500MiB"),
    *calls("torch", "reducescatter", "12B 37kB 3.3MB 50MiB 500MiB"),
    *calls("torch", "send", "4B 300kB 23MB"),
    *calls("torch", "gather", "1004B 23MB"),
    *calls("torch", "reduce", "1004B 23MB"),
    *calls("torch", "allgather", "1004B 3.3MB", uneven=True),
    *calls("torch", "alltoall", "1004B 3.3MB", uneven=True),
    # Async and grouped
    *calls("torch", "allreduce_async_", "4B 200x1004B 40x300kB 23MB"),
    *calls("torch", "allreduce_async", "200x1004B 40x300kB"),
    *calls("torch", "allgather_async", "100x1004B 10x300kB"),
    *calls("torch", "broadcast_async_", "100x1004B 10x300kB"),
    *calls("torch", "broadcast_async", "100x1004B"),
    *calls("torch", "alltoall_async", "100x1004B"),
    *calls("torch", "reducescatter_async", "100x1004B 10x300kB"),
    *calls("torch", "send_async", "100x1004B"),
    *calls("torch", "grouped_allreduce_", "200x1004B 40x300kB"),
    *calls("torch", "grouped_allreduce", "200x1004B"),
    *calls("torch", "grouped_allreduce_async_", "200x1004B"),
    *calls("torch", "grouped_allgather", "100x1004B 10x300kB"),
    *calls("torch", "grouped_reducescatter", "100x1004B 10x300kB"),
    # Types, operations and strides
    *(
        each
        for dtype in ("float16", "bfloat16", "float64", "int8", "int32", "int64")
        for each in calls("torch", "allreduce_", "3.3MB", dtype=dtype)
    ),
    *calls("torch", "allreduce_", "3.3MB", dtype="bool", op="Max"),
    *calls("torch", "allreduce_", "8B 3.3MB", dtype="int64", op="Average"),
    *calls("torch", "allreduce_", "3.3MB", dtype="int32", op="Average"),
    *calls("torch", "allreduce_", "3.3MB", dtype="uint8", op="Average"),
    *calls("torch", "allreduce_", "3.3MB", dtype="float16", op="Average"),
    *(each for op in ("Average", "Min", "Product") for each in calls("torch", "allreduce_", "3.3MB", op=op)),
    *calls("torch", "allreduce_", "3.3MB", prescale=0.5),
    *calls("torch", "reducescatter", "3.3MB", dtype="bfloat16", op="Average"),
    *calls("torch", "allgather", "300001B", dtype="uint8"),
    *calls("torch", "allreduce_", "37kB 3.3MB", strides="transposed"),
    *calls("torch", "allreduce_", "37kB 3.3MB", strides="sliced"),
    *calls("torch", "allreduce_", "3.3MB", strides="channels_last"),
    *calls("torch", "allreduce", "3.3MB", strides="channels_last"),
    *calls("torch", "broadcast_", "3.3MB", strides="channels_last"),
    *calls("torch", "allgather", "3.3MB", strides="transposed"),
    # Other interfaces
    *calls("numpy", "allreduce_", "4B 3.3MB"),
    *calls("numpy", "allreduce", "23MB"),
    *calls("numpy", "allreduce_async_", "200x1004B"),
    *calls("numpy", "allreduce_", "3.3MB", strides="transposed"),
    *calls("numpy", "allreduce_", "3.3MB", strides="sliced"),
    *(
        each
        for function in ("allgather", "broadcast_", "alltoall", "reducescatter")
        for each in calls("numpy", function, "300kB")
    ),
    *calls("cupy", "allreduce_", "4B 23MB"),
    *calls("cupy", "allreduce_async_", "200x1004B"),
    *calls("cupy", "broadcast_", "3.3MB"),
    *calls("cupy", "allgather", "3.3MB"),
    *(
        each
        for interface in ("tf_eager", "tf_function", "tf_xla")
        for function, sizes in (
            ("allreduce", "4B 23MB"),
            ("grouped_allreduce", "100x1004B"),
            ("broadcast", "3.3MB"),
            ("allgather", "3.3MB"),
            ("reducescatter", "3.3MB"),
            ("alltoall", "3.3MB"),
        )
        for each in calls(interface, function, sizes)
    ),
    *calls("tf_function", "allreduce", "100x1004B"),
    *calls("tf_function", "allreduce", "3.3MB", dtype="float16", op="Average"),
    # More ranks
    *(each for ranks in (3, 4, 8) for each in calls("torch", "allreduce_", "4B 300kB 23MB", ranks)),
    *(
        each
        for function in ("allgather", "broadcast_", "alltoall", "reducescatter")
        for each in calls("torch", function, "3.3MB", 3) + calls("torch", function, "300kB", 8)
    ),
    *calls("torch", "allreduce_async_", "100x1004B", 4),
    *calls("torch", "allreduce_", "4B 3.3MB", 3, members=(0, 2)),
    *calls("torch", "allgather", "300kB", 3, members=(0, 2)),
]

FEATURES = [
    *(cell("torch.barrier", features.Barrier(), ranks) for ranks in (2, 8)),
    *(
        cell(f"torch.{function}.{content}", features.Objects(function, content))
        for function in ("broadcast_object", "allgather_object")
        for content in features.OBJECTS
    ),
    *(cell(f"torch.sparse_allreduce.{rows}-rows", features.SparseAllreduce(rows)) for rows in (33, 20_011)),
    cell("torch.adasum.1004B", features.Adasum(251)),
    *(cell("torch.adasum.3.3MB", features.Adasum(825_000), ranks) for ranks in (2, 4)),
    cell("torch.autograd_allreduce.1008B", features.Autograd("allreduce", 252)),
    *(
        cell(f"torch.autograd_{function}.3.3MB", features.Autograd(function, 825_000))
        for function in ("allreduce", "allgather", "alltoall")
    ),
    cell("torch.sync_batch_norm.32x100", features.SyncBatchNorm((32, 100))),
    cell("torch.sync_batch_norm.8x64x56x56", features.SyncBatchNorm((8, 64, 56, 56))),
    *(
        cell(f"torch.{function}.{name}", features.BroadcastState(function, model))
        for function in ("broadcast_parameters", "broadcast_optimizer_state")
        for name, model in (("encoder", Encoder), ("400-small", ManySmall))
    ),
]

# The time added to a plain step.
TRAINING = [
    step("torch.step.conv_net", TrainingStep(ConvNet, sequences=2)),
    step("torch.step.conv_net", TrainingStep(ConvNet, sequences=2), ranks=3),
    step("torch.step.lstm", TrainingStep(Recurrent)),
    step("torch.step.lstm.4-passes", TrainingStep(Recurrent, recipe=Recipe(passes=4))),
    step("torch.step.embeddings", TrainingStep(Embeddings, sequences=8)),
    step("torch.step.embeddings.sparse", TrainingStep(SparseEmbeddings, sequences=8)),
    step("tf_function.step.40-layers", KerasStep(20, (509, 127), fit=False)),
    fit("tensorflow", TENSORFLOW),
    fit("torch", KERAS_TORCH),
    fit("jax", KERAS_JAX),
]


class Launch(Workload):
    """No worker runs it, since it is a launch itself: see start_up.py."""

    def ways(self, library: Any, team: Any) -> dict[Any, Any]:
        return {}


START_UP = [cell("launcher.first_step", Launch(), patience=120)]

CELLS = COLLECTIVES + FEATURES + TRAINING
