"""Which failures ringrun tries again, and which end the job."""

import psutil
import pytest

import ringreduce
from tests.elastic.tools import Run
from tests.launcher.tools import alive, assert_empties, python, reports, ringrun

COUNTING = """
import ringreduce as hvd
hvd.init()
@hvd.elastic.run
def train(state):
    state.commit()  # This is no progress.
    while state.step < 8:
        state.step += 1
        if hvd.rank() == 0 and (FAILS):
            raise KeyError("the bug")
        state.commit()
        fresh.append(1)
fresh = []
train(hvd.elastic.ObjectState(step=0))
"""


def test_a_dead_or_frozen_rank_does_not_cost_its_host(tmp_path):
    with Run(tmp_path, "-np", 2, "--min-np", 1, "--silence-seconds", 2) as run:
        run.until_step(3)
        run.ranks()[0].kill()
        run.until_step(15)
        run.ranks()[1].suspend()
        run.until("rank 1 on")
        everything = psutil.Process(run.process.pid).children(recursive=True)
        run.finish()
    assert [size for _, size in run.starts()] == [2, 2, 2]
    assert "was killed by SIGKILL" in run.output and "froze" in run.output
    assert_empties(lambda: alive(everything))  # The commits' memory is theirs alone.


def test_a_bug_ends_the_job_with_its_traceback():
    done = ringrun("-np", "2", "--min-np", "1", *python(COUNTING.replace("FAILS", "state.step == 5")))
    _, last_words = done.stderr.split("3 times with no progress in between")
    assert done.returncode == 1 and "Traceback" in last_words and "KeyError: 'the bug'" in last_words


def test_failures_with_progress_between_them_go_on_until_the_reset_limit():
    command = python(COUNTING.replace("FAILS", "len(fresh) == 2"))
    done = ringrun("-np", "1", "--reset-limit", "3", *command)
    assert done.returncode == 0 and done.stderr.count("starting again") == 3, done.stderr
    done = ringrun("-np", "1", "--reset-limit", "1", *command)
    assert done.returncode == 1 and done.stderr.endswith("having used up --reset-limit 1.\n"), done.stderr


def test_what_runs_before_the_last_commit_does_not_undo_it():
    """A second fold is under way, and the script commits on its way to the elastic function."""
    code = """
    import ringreduce as hvd
    hvd.init()
    @hvd.elastic.run
    def train(state):
        report([state.fold, state.step])
        fresh, state.step = state.step == 0, 1
        state.commit()
        if state.fold == 1 and fresh:
            os._exit(3)
    for fold in range(2):
        state = hvd.elastic.ObjectState(fold=fold, step=0)
        state.register_reset_callbacks([lambda: report("reset")])
        state.commit()
        train(state)
    """
    said = reports(ringrun("-np", "1", "--min-np", "1", *python(code)))
    assert said == ["reset", [0, 0], [0, 0], [1, 0], [1, 1]]  # Sorted.


def test_run_returns_the_results_of_the_last_launch():
    def job():
        import ringreduce as hvd

        def train(state):
            state.launches += 1
            state.commit()
            assert state.launches > 1 or hvd.rank() == 0
            return state.launches

        hvd.init()
        return hvd.elastic.run(train)(hvd.elastic.ObjectState(launches=0))

    assert ringreduce.run(job, num_proc=2, min_num_proc=1, reset_limit=1) == [2, 2]


@pytest.mark.parametrize(
    ("flags", "status", "phrase"),
    [
        ("-np 2 --min-np 3 true", 2, "--min-np 3 is more than the 2 slots"),
        ("-np 2 --min-np 2 --max-np 1 true", 2, "--min-np 2 is more than --max-np 1"),
        ("-np 1 --blacklist-cooldown-range 9 1 true", 2, "the shorter time first"),
        ("-H localhost --host-discovery-script true true", 2, "in place of -H"),
        ("--host-discovery-script false true", 1, "the discovery script false exited with status 1"),
        ("--host-discovery-script true --elastic-timeout 0.1 true", 1, "No more came within 0.1 s"),
        ("--host-discovery-script ./windows.sh true", 2, "Unix line ends"),
        ("--host-discovery-script ./plain.sh true", 2, "chmod +x"),
        ("-np 1 --min-np 1 no-such-program", 127, "command not found"),
    ],
)
def test_mistakes_are_named_and_not_tried_again(tmp_path, flags, status, phrase):
    (tmp_path / "plain.sh").write_text("#!/bin/sh\necho localhost\n")
    (tmp_path / "windows.sh").write_bytes(b"#!/bin/sh\r\necho localhost\r\n")
    (tmp_path / "windows.sh").chmod(0o755)
    done = ringrun(*flags.split(), cwd=tmp_path)
    assert done.returncode == status and phrase in done.stderr, done.stderr
    assert "again" not in done.stderr and "Traceback" not in done.stderr


def test_a_bug_is_not_tried_for_ever_because_a_random_number_came_before_the_commit():
    code = """
    import random, ringreduce as hvd
    hvd.init()
    @hvd.elastic.run
    def train(state):
        random.random()  # As a DataLoader does when it starts.
        state.commit()
        raise KeyError("the bug")
    train(hvd.elastic.ObjectState(step=0))
    """
    done = ringrun("-np", "1", "--reset-limit", "12", *python(code))
    assert done.returncode == 1 and "KeyError: 'the bug'" in done.stderr.split("10 times with")[1]


def test_two_states_that_commit_by_turns_are_refused():
    """Only one would come back."""
    code = """
    import ringreduce as hvd
    hvd.init()
    states = [hvd.elastic.ObjectState(step=0) for _ in range(2)]
    for state in states * 2:
        state.commit()
    """
    done = ringrun("-np", "2", "--reset-limit", "0", *python(code))
    assert done.returncode == 1 and "Put all values into one State" in done.stderr, done.stderr
