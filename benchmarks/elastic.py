"""What elastic training costs: a commit, and the way from a kill to the next step.

    python -m benchmarks.elastic

Two ranks train the 14M-parameter encoder with AdamW, which makes 170 MB of state. The exit status is 1 if a
target is missed.
"""

from __future__ import annotations

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

COPIES_PER_COMMIT = 2.0
RECOVERY_SECONDS = 3.0

_KILLS = 4  # Of each rank in turn.
_SAMPLES = 21


def _say(**fields: float) -> None:
    print(json.dumps(fields))


def _seconds(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


def _rank() -> None:
    began = time.monotonic()  # The same clock in every process.
    import torch

    import ringreduce.torch as hvd
    from benchmarks.models import Encoder

    torch.set_num_threads(1)
    model = Encoder()
    plain = torch.optim.AdamW(model.parameters())
    start_up = time.monotonic() - began  # init(), the restore and the step all count against us.
    hvd.init()
    optimizer = hvd.DistributedOptimizer(plain)

    def compare(state: hvd.elastic.TorchState) -> None:
        """With one rank's copy into tensors that it has used before, while the other rank sleeps."""
        moments = [each for values in optimizer.state.values() for each in values.values()]
        tensors = [*model.state_dict().values(), *moments]
        targets = [each.clone() for each in tensors]
        for _ in range(_SAMPLES):
            copy = _seconds(lambda: torch._foreach_copy_(targets, tensors)) if hvd.rank() == 0 else 0
            hvd.barrier()
            commit = _seconds(state.commit)
            if hvd.rank() == 0:
                _say(copy=copy, commit=commit)

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        model(torch.ones(1, 16, model.width)).sum().backward()
        optimizer.step()
        _say(launch=state.kills, stepped=time.monotonic(), start_up=start_up)
        if state.kills == _KILLS:
            return compare(state)
        state.kills += 1
        state.commit()
        if hvd.rank() == state.kills % 2:
            _say(killed=time.monotonic())
            os.kill(os.getpid(), signal.SIGKILL)
        hvd.barrier()

    train(hvd.elastic.TorchState(model, optimizer, kills=0))


def main() -> int:
    ringrun = [sys.executable, "-m", "ringreduce.launcher", "-np", "2", "--reset-limit", str(_KILLS)]
    command = [*ringrun, sys.executable, "-m", "benchmarks.elastic", "rank"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(done.stderr)
    said = list(map(json.loads, re.findall(r"^\[\d\] (\{.*)", done.stdout, re.MULTILINE)))

    def values(key: str, launch: int | None = None) -> list[float]:
        return [each[key] for each in said if key in each and each.get("launch") == launch]

    copy, commit = statistics.median(values("copy")), statistics.median(values("commit"))
    recoveries = [
        (max(values("stepped", launch)) - killed, max(values("start_up", launch)))
        for launch, killed in enumerate(values("killed"), 1)
    ]
    total, start_up = max(recoveries, key=lambda pair: pair[0] - pair[1])
    cheap, quick = commit / copy <= COPIES_PER_COMMIT, total - start_up < RECOVERY_SECONDS
    verdict = {True: "met", False: "MISSED"}
    print(
        f"commit             {commit / copy:.2f} plain copies  (target: at most {COPIES_PER_COMMIT:g}, "
        f"{verdict[cheap]})  {commit * 1e3:.1f} ms against {copy * 1e3:.1f} ms, medians of {_SAMPLES}\n"
        f"kill to next step  {total - start_up:.2f} s + start-up  (target: under {RECOVERY_SECONDS:g} s, "
        f"{verdict[quick]})  {total:.2f} s with {start_up:.2f} s of imports and model, worst of {_KILLS}"
    )
    return 0 if cheap and quick else 1


if __name__ == "__main__":
    sys.exit(_rank() if sys.argv[1:] == ["rank"] else main())
