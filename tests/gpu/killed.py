"""Rank 1 is killed while rank 0's NCCL kernel waits for it."""

import os
import re
import signal
import time

import numpy as np
import psutil

import ringreduce as hvd
from tests.behaviour.libraries import CuPy
from tests.support.launch import ringrun

MOST_SECONDS = 10


def check_that_the_job_ends(environment):
    """Returns the time of the kill."""
    job = ringrun(2, "-m", __name__, timeout=120, env={**environment, "RINGREDUCE_GPU_TRANSPORT": "nccl"})
    ended, killed = time.time(), re.search(r"killed at ([\d.]+)", job.stdout)
    assert killed and job.returncode != 0 and "used the result" not in job.stdout, job.stdout
    assert ended - float(killed[1]) < MOST_SECONDS, job.stdout
    processes = re.findall(r"process (\d+) has the GPU", job.stdout)
    assert len(processes) == 2 and not any(psutil.pid_exists(int(each)) for each in processes), job.stdout
    return float(killed[1])


if __name__ == "__main__":
    hvd.init()
    lib = CuPy()
    tensor = lib.tensor(np.ones(1 << 20, "float32"))
    lib.delay()
    lib.array(hvd.allreduce_(tensor))
    print(f"process {os.getpid()} has the GPU", flush=True)
    hvd.barrier()
    for _ in range(50 * hvd.rank()):
        lib.delay()
    hvd.allreduce_(tensor)  # It is now queued on both ranks, and held up on rank 1.
    if hvd.rank() == 1:
        time.sleep(0.5)
        print(f"killed at {time.time()}", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    print("used the result", lib.array(tensor)[0], flush=True)
