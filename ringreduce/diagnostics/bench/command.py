"""The course of a benchmark, in a job's ranks or in a process that starts some."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeVar

import numpy as np
import psutil

from ringreduce import common, runtime, settings
from ringreduce.diagnostics.bench.formats import FORMATS
from ringreduce.diagnostics.bench.measure import COLLECTIVES, Result, measure
from ringreduce.diagnostics.bench.options import Options
from ringreduce.diagnostics.words import amount
from ringreduce.errors import RingreduceError
from ringreduce.mpi import launchers
from ringreduce.transports.cuda.libraries import load_cupy
from ringreduce.version import __version__

T = TypeVar("T")

_COPIES = 4  # Of the largest size, that a rank holds at once: its input, two results, and working room.


def run(options: Options, arguments: Sequence[str]) -> int:
    """The exit status, which is 1 if anything was wrong. `arguments` are those of this process."""
    if launchers.detect(os.environ) is None and options.ranks != 1:
        settings.load()
        _check_memory(options, options.ranks or 2, _free_memory())
        if options.device == "cuda":
            load_cupy()
        return _through_own_job(options.ranks or 2, arguments)
    os.environ[settings.variable("autotune")] = "0"  # The header must hold for every row.
    common.init()
    rank = common.rank()
    try:
        _as_rank(options)
        return 0
    except _Refused as problem:
        if rank:
            return 0  # A failure here could end rank 0 before it has spoken.
        raise RingreduceError(str(problem)) from None
    finally:
        common.shutdown()


class _Refused(Exception):
    """Every rank raises it."""


def _through_own_job(ranks: int, arguments: Sequence[str]) -> int:
    # A scheduler's hosts are not this benchmark's.
    command = [sys.executable, "-m", "ringreduce.launcher", "-H", f"localhost:{ranks}"]
    command += [sys.executable, "-m", "ringreduce", *arguments]
    environment = launchers.without_identity(os.environ)
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as job:
        try:
            for line in job.stdout or ():
                label, _, text = line.decode(errors="replace").partition("] ")
                print(text or label, end="", flush=True)
        except BaseException:
            job.terminate()  # ringrun then ends its ranks.
            raise
    return job.returncode if job.returncode >= 0 else 128 - job.returncode


def _as_rank(options: Options) -> None:
    if options.ranks not in (None, common.size()):
        raise _Refused(
            f"-np is {options.ranks}, but the job has {common.size()} ranks. Leave -np to the launcher."
        )
    arrays = _together(lambda: _prepare(options))
    facts = _facts(options, arrays)
    wrong = 0

    def rows() -> Iterator[list[Result]]:
        nonlocal wrong
        for collective in options.collectives:
            for row in measure(collective, options, arrays):
                wrong += sum(result.wrong for result in row)
                yield row

    with contextlib.ExitStack() as files:
        output = _together(lambda: _open(options.output, files))
        for line in FORMATS[options.format](facts, rows()):
            _together(lambda: _write(line, output))  # noqa: B023
    if wrong:
        raise _Refused(f"{wrong:,} elements were WRONG. Run `ringreduce doctor` on the same hosts.")


def _together(action: Callable[[], T]) -> T:
    """Collective. If it fails on any rank, all stop."""
    problem = ""
    try:
        result = action()
    except (OSError, RuntimeError) as error:  # Ours and CUDA's are of the second kind.
        problem = f"rank {common.rank()}: {error}"
    if first := next(filter(None, common.allgather_object(problem)), None):
        raise _Refused(first)
    return result


def _prepare(options: Options) -> Any:
    """NumPy or CuPy."""
    _check_memory(options, common.local_size(), _free_memory())
    if options.device == "cpu":
        return np
    cupy = load_cupy()
    gpus = cupy.cuda.runtime.getDeviceCount()
    if not gpus:
        raise RingreduceError("there is no GPU. Check CUDA_VISIBLE_DEVICES, or leave out --device cuda.")
    cupy.cuda.Device(common.local_rank() % gpus).use()
    _check_memory(options, -(-common.local_size() // gpus), cupy.cuda.runtime.memGetInfo()[0], "GPU")
    return cupy


def _free_memory() -> int:
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # There is no container, or it has no limit.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def _check_memory(options: Options, ranks: int, free: int, where: str = "host") -> None:
    if (needed := _COPIES * ranks * options.sizes[-1]) > free:
        raise RingreduceError(
            f"a size of {amount(options.sizes[-1])} needs {amount(needed)} on this {where}, which has "
            f"{amount(free)} free. Keep --max-bytes below {amount(free / _COPIES / ranks)}."
        )


def _open(path: Path | None, files: contextlib.ExitStack) -> TextIO | None:
    if common.rank() or path is None:
        return None if common.rank() else sys.stdout
    try:
        file = path.open("w", encoding="utf-8")
    except OSError as error:
        raise RingreduceError(f"cannot write {path}: {error.strerror}. Give --output another file.") from None
    files.callback(_close, file)
    return file


def _close(file: TextIO) -> None:
    """Each line has been flushed, so this only repeats a failure, and must not hide its report."""
    with contextlib.suppress(OSError):
        file.close()


def _write(line: str, output: TextIO | None) -> None:
    try:
        if output:
            print(line, file=output, flush=True)
    except OSError as error:
        raise RingreduceError(f"cannot write the results: {error.strerror}.") from None


def _facts(options: Options, arrays: Any) -> dict[str, object]:
    job, group = runtime.current_job(), common.global_process_set.coordinator().group
    library = "none"
    if job.comm:
        from mpi4py import MPI

        vendor, version = MPI.get_vendor()
        library = f"{vendor} {'.'.join(map(str, version))}"
    route: dict[str, object] = {name: value for name, value in group.way.choice._asdict().items() if value}
    if arrays is not np:
        COLLECTIVES.allreduce(arrays.asarray(np.zeros(1)))  # The first call chooses the transport.
        route = {"transport": type(group.gpu.transport).__name__}
    return {
        "ringreduce": __version__,
        "ranks": job.size,
        "hosts": dict(Counter(place.hostname for place in job.places)),
        "mpi": library,
        "device": options.device,
        **route,
        "compression": options.compression,
        "iterations": options.iterations,
        "warmup": options.warmup,
    }
