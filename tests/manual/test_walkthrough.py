"""examples/checkpoints.py keeps the promises of docs/walkthrough.md."""

import re
import shutil
import sys

import torch

from tests.support.launch import launch, ringrun

PRELUDE = """
import os, runpy, signal, sys, torch
folder = sys.argv[1]

def train(name, *flags):
    sys.argv[1:] = f"{folder}/{name}", "--epochs", "4", *flags
    runpy.run_path("examples/checkpoints.py")
"""

WHOLE_AND_KILLED = """
train("whole", "--shard")
save = torch.save

def die_while_saving(checkpoint, file):
    save(checkpoint, file)
    if checkpoint["epochs"] == 3:
        file.truncate(100)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = die_while_saving
train("killed", "--shard")
"""


def epochs(job):
    return [int(each) for each in re.findall(r"epoch +(\d+)", job.stdout)]


def test_a_run_that_is_killed_while_saving_resumes_to_the_same_weights(tmp_path):
    def weights(name):
        return torch.load(tmp_path / name)["model"]

    killed = ringrun(2, "-u", "-c", PRELUDE + WHOLE_AND_KILLED, tmp_path)
    assert killed.returncode != 0 and epochs(killed) == [1, 2, 3, 4, 1, 2], killed.stdout
    for name in "two", "one":
        shutil.copy(tmp_path / "killed", tmp_path / name)

    resume = "train('killed', '--shard'); train('two', '--shard', '--dropout=0')"
    two = ringrun(2, "-c", PRELUDE + resume, tmp_path)
    assert two.returncode == 0 and epochs(two) == [3, 4, 3, 4], two.stdout
    torch.testing.assert_close(weights("killed"), weights("whole"), rtol=0, atol=0)

    # Another number of ranks, and no sharding. Dropout is off, because its masks depend on the ranks.
    one = launch([sys.executable, "-c", PRELUDE + "train('one', '--dropout=0')", tmp_path])
    assert one.returncode == 0 and epochs(one) == [3, 4], one.stdout
    torch.testing.assert_close(weights("one"), weights("two"))
    alone, shared = (re.findall(r"accuracy ([\d.]+)%", job.stdout)[-2:] for job in (one, two))
    assert alone == shared and float(alone[-1]) > 90
