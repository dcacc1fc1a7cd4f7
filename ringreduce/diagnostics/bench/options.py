"""The command line of `ringreduce bench`."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path

from ringreduce import settings

COLLECTIVES = ("allreduce", "allgather", "broadcast", "reducescatter", "alltoall")
REDUCING = ("allreduce", "reducescatter")
_FLOATS = ("float16", "float32", "float64")
_DTYPES = (*_FLOATS, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_MOST_CALLS = 1_000_000


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "collectives",
        nargs="*",
        metavar="COLLECTIVE",
        help=f"{', '.join(COLLECTIVES)} or all (default: the first)",
    )
    add("-np", metavar="N", help="without a launcher, the ranks to start on this host (default: 2)")
    add("-b", "--min-bytes", default="8", metavar="SIZE", help="(default: 8)")
    add("-e", "--max-bytes", metavar="SIZE", help="(default: 64MiB)")
    add("-f", "--factor", default="2", metavar="N", help="from one size to the next (default: 2)")
    add("-n", "--iterations", default="20", metavar="N", help="timed calls (default: 20)")
    add("-w", "--warmup", default="5", metavar="N", help="calls before those (default: 5)")
    add("--dtype", default="float32", choices=_DTYPES)
    add("--op", default="sum", choices=("sum", "average", "min", "max", "product"), type=str.lower)
    add("--compression", default="none", choices=("none", "fp16", "bf16"))
    add("--device", default="cpu", choices=("cpu", "cuda"))
    add("--format", default="table", choices=("table", "json", "csv"))
    add("-o", "--output", type=Path, metavar="FILE", help="write there, on rank 0's host")


@dataclass(frozen=True)
class Options:
    collectives: list[str]
    ranks: int | None
    sizes: list[int]
    iterations: int
    warmup: int
    dtype: str
    op: str
    compression: str
    device: str
    format: str
    output: Path | None


def read(given: argparse.Namespace) -> Options:
    """Raises ValueError for what makes no sense."""
    named = [settings.choice(*COLLECTIVES, "all").parse("a collective", each) for each in given.collectives]
    collectives = list(COLLECTIVES if "all" in named else dict.fromkeys(named or COLLECTIVES[:1]))
    least = settings.SIZE.parse("--min-bytes", given.min_bytes)
    most = settings.SIZE.parse("--max-bytes", given.max_bytes or str(max(least, 64 * settings.MIB)))
    if not 1 <= least <= most <= 1 << 50:
        raise ValueError(
            f"sizes from {settings.spell(least)} to {settings.spell(most)} make no sense. Give --min-bytes 1 "
            "or more, and a --max-bytes that is no less and fits in memory."
        )
    factor, sizes = settings.integer(2).parse("--factor", given.factor), [least]
    while sizes[-1] * factor <= most:
        sizes.append(sizes[-1] * factor)
    if given.compression != "none":
        if given.dtype not in _FLOATS[1:]:
            raise ValueError(f"--compression narrows float32 and float64, not {given.dtype}. Leave one out.")
        if not set(collectives) & set(REDUCING):
            raise ValueError(f"--compression works with {' and '.join(REDUCING)} only. Name one of them.")
    return Options(
        collectives=collectives,
        ranks=None if given.np is None else settings.integer(1, 1024).parse("-np", given.np),
        sizes=sizes,
        iterations=settings.integer(1, _MOST_CALLS).parse("--iterations", given.iterations),
        warmup=settings.integer(0, _MOST_CALLS).parse("--warmup", given.warmup),
        dtype=given.dtype,
        op=given.op,
        compression=given.compression,
        device=given.device,
        format=given.format,
        output=given.output,
    )
