"""Times one collective at each size, through the API that users call."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ringreduce import common
from ringreduce.collectives.api import Collectives
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.compression import Compression
from ringreduce.collectives.ops import ReduceOp
from ringreduce.diagnostics.bench.answers import Answers
from ringreduce.diagnostics.bench.options import REDUCING, Options

Call = Callable[[Any], Any]

COLLECTIVES: Collectives[Any] = Collectives(ARRAYS)


class Result(NamedTuple):
    collective: str
    bytes: int  # In the larger of a rank's input and output.
    count: int  # type: ignore[assignment]  # Elements; in a rank's part, where the data has parts.
    dtype: str
    op: str
    in_place: bool
    seconds: float  # The slowest rank's mean.
    algorithm_bandwidth: float  # Bytes a second.
    bus_bandwidth: float
    wrong: int  # Elements, over all ranks.


def measure(collective: str, options: Options, arrays: Any) -> Iterator[list[Result]]:
    """Collective. For each size, the result out of place and, if there is such a form, in place."""
    ranks, element = common.size(), np.dtype(options.dtype).itemsize
    parts = 1 if collective in ("allreduce", "broadcast") else ranks
    # What the busiest link carries for each byte, so that figures compare between numbers of ranks.
    load = {"allreduce": 2 * (ranks - 1) / ranks, "broadcast": 1.0}.get(collective, (ranks - 1) / ranks)
    answers = Answers(collective, options, common.rank(), ranks, arrays)
    op = options.op if collective in REDUCING else ""

    def one(call: Call, count: int, in_place: bool) -> Result:
        wrong = answers.wrong(call(source := answers.source(count)), count)
        if in_place:
            # Anything else would grow with each call, and overflow.
            source[...] = arrays.asarray(np.zeros(1, options.dtype))
        seconds, last = _time(call, source, options, arrays)
        if not in_place:
            wrong = max(wrong, answers.wrong(last, count))
        times, wrongs = zip(*common.allgather_object((seconds, wrong)), strict=True)
        size, seconds = parts * count * element, max(times)
        speed = size / seconds
        return Result(
            collective, size, count, options.dtype, op, in_place, seconds, speed, speed * load, sum(wrongs)
        )

    for count in dict.fromkeys(max(size // element // parts, 1) for size in options.sizes):
        yield [one(call, count, bool(in_place)) for in_place, call in enumerate(_calls(collective, options))]


def _calls(collective: str, options: Options) -> list[Call]:
    """Out of place, then in place."""
    call, op = getattr(COLLECTIVES, collective), ReduceOp[options.op.capitalize()]
    if collective == "broadcast":
        return [partial(call, root_rank=0), partial(COLLECTIVES.broadcast_, root_rank=0)]
    if collective not in REDUCING:
        return [call]
    calls: list[Call] = [partial(call, op=op, compression=getattr(Compression, options.compression))]
    if collective == "allreduce" and options.compression == "none":
        calls.append(partial(COLLECTIVES.allreduce_, op=op))
    return calls


def _time(call: Call, source: Any, options: Options, arrays: Any) -> tuple[float, Any]:
    """Seconds for each call, and the last one's result."""

    def repeat(times: int) -> Any:
        result = source
        for _ in range(times):
            result = call(source)
        if arrays is not np:
            arrays.cuda.get_current_stream().synchronize()
        return result

    repeat(options.warmup)
    common.barrier()
    began = time.perf_counter()
    last = repeat(options.iterations)
    return (time.perf_counter() - began) / options.iterations, last
