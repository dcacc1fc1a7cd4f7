"""Measures ringreduce beside DDP on one GPU, and says which targets are met."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from tests.support.launch import ringrun

Line = tuple[str, bool]  # The text, and whether it meets its target. A line without a target does.
_TIMEOUT_SECONDS = 240


def one_rank(medians: dict[str, Any]) -> Iterator[Line]:
    for model, step in medians.items():
        ours, ddp = (step[library] - step["alone"] for library in ("ringreduce", "DDP"))
        text = f"{model}: ringreduce adds {ours:.2f} ms to {step['alone']:.2f} ms, and DDP {ddp:.2f} ms"
        yield f"{text}. Target: at most half", ours <= ddp / 2


def two_ranks(medians: dict[str, Any]) -> Iterator[Line]:
    for model, step in medians.items():
        ours, ddp = step["ringreduce"], step["DDP"]
        yield f"{model}: a step takes {ours:.1f} ms, and DDP's {ddp:.1f} ms. Target: no slower", ours <= ddp


def packing(medians: dict[str, float]) -> Iterator[Line]:
    flat = medians.pop("flat copy")
    for name, time in medians.items():
        text = f"{name}: {1000 * time:.0f} us, {flat / time:.0%} of the speed of a flat copy"
        yield f"{text} ({1000 * flat:.0f} us). Target: 85%", flat / time >= 0.85


def sharing(medians: dict[str, float]) -> Iterator[Line]:
    gloo, nccl = medians.pop("gloo"), medians.pop("NCCL")
    yield f"torch.distributed: gloo {gloo:.2f} ms, NCCL {nccl:.2f} ms", True
    for route, time in medians.items():
        speed, has_target = min(gloo, nccl) / time, route.startswith("auto")
        text = f"{route}: {time:.2f} ms, {speed:.1f}x the better of those"
        yield text + ". Target: 3x" * has_target, speed >= 3 or not has_target


# The title, the worker's function, the ranks, and the verdict.
PARTS = {
    "one-rank": ("One rank through NCCL", "steps", 1, one_rank),
    "two-ranks": ("Two ranks through NCCL", "steps", 2, two_ranks),
    "packing": ("Packing ResNet-50's gradients", "packing", 1, packing),
    "sharing": ("An allreduce of 64 MiB between two ranks on one GPU", "sharing", 2, sharing),
}


def run(part: str, device: str) -> bool:
    title, function, ranks, judge = PARTS[part]
    settings = {
        "RINGREDUCE_GPU_TRANSPORT": "nccl",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
    }
    try:
        job = ringrun(
            ranks, "-m", "benchmarks.gpu.worker", function, device, timeout=_TIMEOUT_SECONDS, env=settings
        )
        output, result = job.stdout, job.returncode == 0 and re.search("RESULT (.*)", job.stdout)
    except AssertionError as timeout:
        output, result = str(timeout), None
    if not result:
        print(f"{title}: FAILED\n{output}", flush=True)
        return False
    card, medians = json.loads(result[1])
    lines = [(text, met or device == "cpu") for text, met in judge(medians)]
    print(
        f"{title} ({card})",
        *(f"  {text}{'' if met else '  MISSED'}" for text, met in lines),
        sep="\n",
        flush=True,
    )
    return all(met for _, met in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--device",
        choices=("cuda", "cpu"),
        default="cuda",
        help="cpu only tries the scripts, and judges nothing",
    )
    arguments = parser.parse_args()
    outcomes = [run(part, arguments.device) for part in arguments.only]
    sys.exit(not all(outcomes))
