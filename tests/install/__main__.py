"""Runs the cells, those of different Pythons side by side, and prints their outcomes."""

from __future__ import annotations

import argparse
import fnmatch
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.install.cells import CELLS, Cell, Environment
from tests.install.supplies import Supplies
from tests.install.user import Failure, Shell, expect, hand_over

TAIL = 30  # Lines shown from the log of a failed cell.


@contextmanager
def new_shell(cache: Path, name: str) -> Iterator[Shell]:
    """Its folder is empty, and outside the checkout."""
    log = cache / f"{name}.log"
    log.unlink(missing_ok=True)
    log.touch(exist_ok=False)
    with tempfile.TemporaryDirectory(prefix="ringreduce-") as folder:
        hand_over(Path(folder))
        try:
            yield Shell(cache, Path(folder), log)
        except (Failure, OSError) as error:
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-TAIL:])
            print(f"--- {log}\n{tail}", file=sys.stderr)
            raise Failure(str(error)) from error


def run(cell: Cell, cache: Path, supplies: Supplies) -> tuple[bool, str]:
    start = time.monotonic()
    try:
        with new_shell(cache, cell.name) as shell:
            passed, detail = True, cell.run(Environment(shell, supplies, cell.python))
    except Failure as failure:
        passed, detail = False, str(failure)
    outcome, seconds = "passed" if passed else "FAILED", time.monotonic() - start
    print(f"{cell.name} {outcome}", flush=True)
    return passed, f"{cell.name:21}{cell.python:8}{outcome:9}{seconds:7.0f}  {detail}"


def main() -> int:
    names = [cell.name for cell in CELLS]
    parser = argparse.ArgumentParser(prog="python -m tests.install", epilog=f"Cells: {', '.join(names)}")
    parser.add_argument("cells", nargs="*", default=["*"], help="names, or patterns such as 'torch-*'")
    parser.add_argument("--cache", type=Path, required=True, help="the folder for downloads and builds")
    options = parser.parse_args()
    for pattern in options.cells:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no cell matches {pattern!r}. The cells are {', '.join(names)}.")
    cells = [cell for cell in CELLS if any(fnmatch.fnmatch(cell.name, each) for each in options.cells)]
    versions = sorted({cell.python for cell in cells})

    cache = options.cache.resolve()
    os.umask(0o022)
    if not cache.exists():
        cache.mkdir(parents=True)
        hand_over(cache)
    with new_shell(cache, "supplies") as shell:
        expect(
            shell.succeeds("mkdir", "-p", cache / "home") and shell.succeeds("test", "-w", cache),
            f"The test's user cannot write to {cache}. Set INSTALL_CACHE to a new folder that all can reach.",
        )
        supplies = Supplies.gather(shell, versions)

    def run_lane(version: str) -> dict[Cell, tuple[bool, str]]:
        return {cell: run(cell, cache, supplies) for cell in cells if cell.python == version}

    with ThreadPoolExecutor(len(versions)) as pool:
        results = {cell: result for lane in pool.map(run_lane, versions) for cell, result in lane.items()}
    print(f"\n{'cell':21}{'Python':8}{'outcome':9}seconds", *(results[cell][1] for cell in cells), sep="\n")
    return 0 if all(passed for passed, _ in results.values()) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(str(failure))
