"""A checked allreduce and a bandwidth figure over one transport, through the API that users call."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ringreduce import common, settings
from ringreduce.collectives.api import Collectives
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.diagnostics.doctor.finding import Finding, error, fine
from ringreduce.diagnostics.doctor.host import Host
from ringreduce.diagnostics.words import amount, duration
from ringreduce.errors import RingreduceError
from ringreduce.transports.cuda.libraries import load_cupy

_ELEMENTS = (4 << 20) + 3  # It divides evenly among no number of ranks that is likely.
_SECONDS_PER_FIGURE = 0.25
_collectives: Collectives[Any] = Collectives(ARRAYS)


@dataclass
class Trial:
    device: str
    transport: str
    ranks: int
    latency: float | None = None  # Seconds for 4 bytes.
    bandwidth: float | None = None  # Bytes a second that each rank sends in a ring, as nccl-tests count.
    problem: str = ""

    def __str__(self) -> str:
        return f"{self.transport} ({self.device.upper()})"

    def finding(self) -> Finding:
        if self.latency is None or self.bandwidth is None or self.problem:
            return error("allreduce", f"{self}: {self.problem}", self._cure())
        return fine(
            "allreduce",
            f"{self}: right on {self.ranks} ranks; 4 B in {duration(self.latency)}, "
            f"{amount(4 * _ELEMENTS)} at {self.bandwidth / 1e9:.3g} GB/s",
        )

    def _cure(self) -> str:
        if self.device == "cuda":
            if self.transport == "staged":
                return "Check the GPUs with nvidia-smi, and that CuPy is the build for the driver's CUDA."
            return "NCCL_DEBUG=INFO shows what NCCL does, and --gpu-transport staged does without it."
        if self.transport == "shared_memory":
            return "Run all ranks of a host as one user in one container, or use --transport ring."
        return (
            "Name a network that works with --network-interface, or rule RDMA out with --tcp. "
            "On a slow network, raise --timeout."
        )


def plan(hosts: Sequence[Host]) -> list[Trial]:
    """On one host, the hierarchical transports would be shared memory and NCCL again."""
    size, several = sum(len(host.ranks) for host in hosts), len(hosts) > 1
    transports = [
        ("cpu", name) for name in (["ring", "hierarchical"] if several else ["shared_memory", "ring"])
    ]
    if all(host.usable_gpus and host.nccl is not None and host.nccl >= 0 for host in hosts):
        transports.append(("cuda", "staged"))
        if all(host.nccl for host in hosts):
            transports += [("cuda", "nccl")] + [("cuda", "hierarchical")] * several
    return [Trial(device, transport, size) for device, transport in transports]


def run(trial: Trial) -> None:
    """Collective. Fills in the figures, or the problem that this rank had."""
    on_gpu = trial.device == "cuda"
    os.environ[settings.variable("transport")] = "auto" if on_gpu else trial.transport
    os.environ[settings.variable("gpu_transport")] = trial.transport if on_gpu else "auto"
    os.environ[settings.variable("timeline")] = "DYNAMIC"  # The user's trace is not ours to replace.
    try:
        common.init()
        arrays = load_cupy() if on_gpu else np
        if on_gpu:
            arrays.cuda.Device(common.local_rank() % arrays.cuda.runtime.getDeviceCount()).use()
        trial.latency = _time(arrays, 1)
        trial.bandwidth = 4 * _ELEMENTS / _time(arrays, _ELEMENTS) * 2 * (trial.ranks - 1) / trial.ranks
    except Exception as problem:
        trial.problem = str(problem) if isinstance(problem, RingreduceError) else repr(problem)
    finally:
        common.shutdown()


def _time(arrays: Any, count: int) -> float:
    """Seconds for one allreduce of `count` floats, after a first one that is checked."""
    # Small whole numbers add up exactly in any order. No two ranks, and no neighbours, have the same.
    pattern, size = (np.arange(count) % 251).astype(np.float32), common.size()
    terms = arrays.asarray(pattern + common.rank() % 1024)

    def reduce(times: int) -> tuple[Any, float]:
        began = time.perf_counter()
        for _ in range(times):
            result = _collectives.allreduce(terms, op=common.Sum)
        result[:1].tolist()  # A GPU has to finish.
        return result, (time.perf_counter() - began) / times

    result = reduce(1)[0]
    expected = pattern * size + sum(rank % 1024 for rank in range(size))
    wrong = int(np.count_nonzero((result if arrays is np else result.get()) != expected))
    if any(counts := common.allgather_object(wrong)):
        rank = counts.index(max(counts))
        raise RingreduceError(f"{counts[rank]:,} of {count:,} sums were WRONG on rank {rank}.")
    slowest = max(common.allgather_object(reduce(1)[1]))
    return reduce(max(1, min(100, int(_SECONDS_PER_FIGURE / slowest))))[1]
