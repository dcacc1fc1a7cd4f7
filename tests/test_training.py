import re
import sys

import pytest

from tests.support.launch import BIN, launch, ringrun, run_checks


def test_three_ranks_train_as_one_process():
    run_checks(3, "tests/training")


def test_gradients_and_parameters_may_move_on_every_step():
    job = ringrun(8, "tests/training/moving_addresses.py", timeout=300)
    assert (job.returncode, job.stdout.count("weights are exact")) == (0, 8), job.stdout


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ([BIN / "ringrun", "-np", 2], 2),
        ([BIN / "mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 4], 4),
        ([], 1),
    ],
    ids=["ringrun", "mpirun", "python"],
)
def test_the_demo_learns(launcher, ranks):
    job = launch([*launcher, sys.executable, "examples/digits.py"], timeout=180)
    assert job.returncode == 0, job.stdout
    (accuracy,) = re.findall(rf"held-out accuracy ([\d.]+)% with {ranks} ranks", job.stdout)
    assert float(accuracy) >= 97


def test_fine_tuning_a_pretrained_model_gives_the_losses_of_one_process():
    example = ["examples/finetune_gpt2.py", "--steps", 4]
    figures = []
    for job in launch([sys.executable, *example], timeout=600), ringrun(2, *example, timeout=300):
        assert job.returncode == 0, job.stdout
        figures.append([float(each) for each in re.findall(r"(?:loss|norm) (\d+\.\d+)", job.stdout)])
    assert len(figures[0]) == 8
    assert min(figures[0][1::2]) > 1, "clipping changed nothing"
    assert figures[1] == pytest.approx(figures[0], rel=1e-3)
