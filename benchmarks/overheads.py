"""What the watchdog and the timeline cost a training step: python -m benchmarks.overheads

Two ranks train. The timeline is switched on and off in turns of a second, so that its background writing
counts, and the figure is the median over neighbouring turns. The watchdog is too cheap to show that way:
its figure is all the processor time of its threads and its side process, as a share of the ranks' time.
The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

WATCHDOG_SHARE, TIMELINE_SHARE = 0.01, 0.03
_TURNS = 30  # Neighbouring turns differ by as much as the target, with or without a timeline.


def _watchdog_seconds(own_threads: set[int]) -> float:
    """The warden, and every thread of this rank but these. MPI's own are counted too."""
    tasks = [each for each in Path("/proc/self/task").iterdir() if int(each.name) not in own_threads]
    for process in psutil.process_iter(["cmdline"]):
        if "ringreduce.watchdog.warden" in " ".join(process.info["cmdline"] or ()):
            tasks += Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) * 1e-9


def _rank(trace: str) -> None:
    import torch

    import ringreduce.torch as hvd
    from benchmarks.models import Encoder, ManySmall

    hvd.init()

    def seconds_per_step(step: Callable[[], None], steps: int) -> float:
        hvd.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        return hvd.allreduce(torch.tensor((time.perf_counter() - start) / steps), op=hvd.Max).item()

    def trainer(model: torch.nn.Module, width: int) -> Callable[[], None]:
        hvd.broadcast_parameters(model.state_dict(), 0)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.01))
        inputs, targets = torch.randn(2, 1, 16, width)

        def step() -> None:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()

        return step

    missed = False
    for kind in Encoder, ManySmall:
        step = trainer(kind(), kind.width)
        steps = round(1 / min(seconds_per_step(step, 10) for _ in range(2)))
        ours = {each.native_id or 0 for each in threading.enumerate() if "watchdog" not in each.name}
        before = _watchdog_seconds(ours)
        wall = seconds_per_step(step, 4 * steps) * 4 * steps
        watchdog = (_watchdog_seconds(ours) - before) / wall

        shares = []
        for _ in range(_TURNS):
            off = seconds_per_step(step, steps)
            hvd.start_timeline(trace)
            on = seconds_per_step(step, steps)
            hvd.stop_timeline()
            shares.append(on / off - 1)
        for name, share, limit in (
            ("watchdog", watchdog, WATCHDOG_SHARE),
            ("timeline", statistics.median(shares), TIMELINE_SHARE),
        ):
            missed |= share >= limit
            if hvd.rank() == 0:
                verdict = "met" if share < limit else "MISSED"
                print(f"{name}  {share:6.2%} of a {off * 1e3:.0f} ms step  (under {limit:.0%}: {verdict})")
    sys.exit(missed and hvd.rank() == 0)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        ringrun = [str(Path(sys.executable).with_name("ringrun")), "-np", "2"]
        worker = [sys.executable, "-m", "benchmarks.overheads", str(Path(folder, "trace.json"))]
        return subprocess.run([*ringrun, *worker], timeout=600, check=False).returncode


if __name__ == "__main__":
    sys.exit(_rank(sys.argv[1]) if sys.argv[1:] else main())
