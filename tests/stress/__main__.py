"""Runs seeded random programs at 2 to 8 ranks, and ends each launch by killing or freezing one rank."""

import argparse
import collections
import os
import random
import signal
import sys
import time

from tests.watchdog.tools import Job, seconds

SILENCE = 3
# From the signal to the job's end. mpirun takes a second or two of its own.
FAULTS = {"kill": (signal.SIGKILL, "died", 5), "freeze": (signal.SIGSTOP, "frozen", SILENCE + 7)}


def launch(seed, programs):
    """Returns what was done to the job, and raises AssertionError if anything went wrong."""
    dice = random.Random(seed)
    ranks, fault = 2 + seed % 7, dice.choice(list(FAULTS))
    launcher, victim = dice.choice(["ringrun", "ringrun", "mpirun"]), dice.randrange(ranks)
    number, cause, deadline = FAULTS[fault]
    print(f"seed {seed}: {ranks} ranks under {launcher}, {fault} of rank {victim}: ", end="", flush=True)
    deadlines = seconds(warning=4.5, shutdown=30, silence=SILENCE)
    with Job.of(ranks, ["-m", "tests.stress.programs", seed, programs], deadlines, launcher) as job:
        job.expect(rf"(?s)(is process.*?){{{ranks}}}", timeout=60 + 10 * programs)
        time.sleep(dice.uniform(0, 0.4))
        assert job.verdict() is None, job.output
        os.kill(job.pid(victim), number)
        began = time.monotonic()
        assert job.wait(deadline) != 0, job.output
        print(f"ended in {time.monotonic() - began:.1f} s", flush=True)
        assert "WRONG" not in job.output and "Traceback" not in job.output, job.output
        if fault == "freeze" or job.verdict():  # A launcher that sees a death may end the job first.
            assert job.verdict() == {"cause": cause, "ranks": [victim]}, f"{job.verdict()}\n{job.output}"
            assert job.reports() and job.reports()[-1].startswith(f"rank {victim} on "), job.output
        assert f"rank {victim} " in job.output.rpartition("is process")[2], job.output
    return fault


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    parser.add_argument("--programs", type=int, default=500, help="how many must run to their end")
    parser.add_argument("--per-launch", type=int, default=10, help="how many of them come before each fault")
    parser.add_argument("--seed", type=int, default=0, help="of the first launch; the others count up")
    options = parser.parse_args()
    tally, failed = collections.Counter(), []
    for seed, done in enumerate(range(0, options.programs, options.per_launch), options.seed):
        programs = min(options.per_launch, options.programs - done)
        try:
            tally.update({launch(seed, programs): 1, "programs": programs})
        except AssertionError as error:
            print(f"FAILED\n{error}", flush=True)
            failed.append(seed)
    print(
        f"{tally['programs']} programs passed in {tally['kill'] + tally['freeze']} launches, "
        f"with {tally['kill']} kills and {tally['freeze']} freezes. Failed seeds: {failed or 'none'}."
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
