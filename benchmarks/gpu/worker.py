"""Takes one kind of samples inside the ranks. Rank 0 prints the medians, in milliseconds, as JSON."""

from __future__ import annotations

import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import ringreduce.torch as hvd
from benchmarks.gpu.models import MODELS
from benchmarks.gpu.training import Trainer, job
from benchmarks.models import resnet_shapes
from ringreduce._native import Buffer, Element, Operation, Reduction
from ringreduce.transports.cuda.gpu import Gpu
from ringreduce.transports.cuda.libraries import load_cupy

Medians = dict[str, float]

_WARM_UP = 5  # Covers the plans of both libraries' buckets, and the replica check.
_LEAD = 40  # Flat copies that keep the GPU busy while the host queues the packing.


def _by_turns(
    works: dict[str, Callable[[], object]], device: torch.device, rounds: int, calls: int
) -> Medians:
    """They alternate, so that a change in the machine's speed reaches all alike."""

    def milliseconds(work: Callable[[], object], calls: int) -> float:
        hvd.barrier()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - began) / calls

    for work in works.values():
        milliseconds(work, _WARM_UP)
    samples = [{name: milliseconds(work, calls) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in samples) for name in works}


def steps(device: torch.device) -> dict[str, Medians]:
    rounds, calls = (2, 1) if device.type == "cpu" else (15, 10) if hvd.size() == 1 else (5, 4)
    libraries = ("alone", "DDP", "ringreduce")
    return {
        model: _by_turns(
            {each: Trainer(model, each, device).step for each in libraries}, device, rounds, calls
        )
        for model in MODELS
    }


def sharing(device: torch.device) -> Medians:
    """Our routes are named after the transport that did the work, so a fall-back cannot pass for IPC."""
    tensor = torch.zeros((64 << 20 if device.type == "cuda" else 4096) // 4, device=device)
    gloo = dist.new_group(backend="gloo")
    peers = {"gloo": lambda: dist.all_reduce(tensor, group=gloo), "NCCL": lambda: dist.all_reduce(tensor)}
    medians = _by_turns(peers, device, 9, 2)
    for route in "auto", "staged", "nccl":
        hvd.shutdown()
        os.environ["RINGREDUCE_GPU_TRANSPORT"] = route
        hvd.init()
        (median,) = _by_turns({route: lambda: hvd.allreduce_(tensor, op=hvd.Sum)}, device, 9, 2).values()
        transport = hvd.global_process_set.coordinator().group.transport(device.type)
        medians[f"{route} ({type(transport).__name__})"] = median
    return medians


def packing(device: torch.device) -> Medians:
    """The GPU's time for ResNet-50's gradients."""
    cupy, gpu = load_cupy(), Gpu.claim(device.index or 0)
    shrunk, lead, rounds = (1, _LEAD, 31) if device.type == "cuda" else (1000, 1, 1)
    counts = [-(-math.prod(shape) // shrunk) for shape in resnet_shapes((3, 4, 6, 3))]
    memory, quarter = gpu.memory, Reduction(Element.float32, Operation.sum, 1, 0.25)
    with gpu.on_our_stream():
        arrays = [cupy.empty(count, "float32") for count in (sum(counts), sum(counts), *counts)]
        flat, packed, *each = map(memory.buffer, arrays)
        gradients, half = Buffer.join(each), packed.slice(0, packed.size // 2)
        works = {
            "flat copy": lambda: memory.copy(packed, flat),
            "pack": lambda: memory.copy(packed, gradients),
            "pack and scale": lambda: memory.scale(packed, gradients, quarter),
            "pack, scale and cast": lambda: memory.narrow(half, gradients, Element.bfloat16, 0.25),
        }

        def milliseconds(work: Callable[[], None]) -> float:
            for _ in range(lead):
                works["flat copy"]()
            start = gpu.mark(gpu.stream, timed=True)
            work()
            end = gpu.mark(gpu.stream, timed=True)
            gpu.wait(end)
            return cupy.cuda.get_elapsed_time(start.event, end.event)

        return {name: statistics.median(milliseconds(w) for _ in range(rounds)) for name, w in works.items()}


if __name__ == "__main__":
    with job(sys.argv[2]) as device:
        medians = {"steps": steps, "sharing": sharing, "packing": packing}[sys.argv[1]](device)
        card = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU, at toy sizes"
        if hvd.rank() == 0:
            print(f"RESULT {json.dumps([f'{card}; PyTorch {torch.__version__}', medians])}", flush=True)
