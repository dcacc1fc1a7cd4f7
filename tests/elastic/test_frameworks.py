import os
import re
import sys
from pathlib import Path

import pytest

from tests.elastic.tools import Run
from tests.launcher.tools import RINGRUN, python, reports, ringrun
from tests.support.launch import launch

# Each launch costs two imports of a framework, so the full test runs only if this names several back ends.
BACKENDS = os.environ.get("ELASTIC_KERAS_BACKENDS", "tensorflow").split()
# Epochs and batches: in an epoch, after its last batch, and before the next one's first.
MOMENTS = ["1 2", "1 5", "2 0"] if len(BACKENDS) > 1 else ["1 2"]


def test_pytorch_ends_with_the_bits_of_an_undisturbed_run(tmp_path):
    """With dropout, a DataLoader, Adam, a schedule, and a last step that one rank has alone.

    The run that is disturbed also shards its optimizer, which must change no bit either.
    """
    with Run(tmp_path, "-np", 2, framework="torch") as run:
        undisturbed = run.finish()
    with Run(tmp_path, "-np", 2, "--min-np", 2, framework="sharded") as run:
        run.until_step(14)
        run.ranks()[0].kill()
        assert run.finish() == undisturbed
    assert run.starts()[1][0] >= 14


@pytest.mark.parametrize("backend", BACKENDS)
def test_keras_ends_with_the_bits_of_an_undisturbed_run(tmp_path, backend):
    pytest.importorskip("keras")

    def train(*flags):
        worker = Path(__file__).with_name("keras_worker.py")
        command = [RINGRUN, "-np", 2, *flags, sys.executable, worker, tmp_path]
        done = launch(command, timeout=240, env={"KERAS_BACKEND": backend})
        assert done.returncode == 0, done.stdout
        return re.findall(r"\[0\] from (.*)", done.stdout), re.findall(r"result (.*)", done.stdout)

    _, undisturbed = train()
    for moment in MOMENTS:
        (tmp_path / f"die at {moment}").touch()
    assert train("--min-np", "2") == (["0 0", *MOMENTS], undisturbed)
    assert len(undisturbed) == 2 and len(set(undisturbed)) == 1 and undisturbed[0].startswith("15 ")


def test_tensorflow_variables_are_synced_and_restored():
    code = """
    import tensorflow as tf
    import ringreduce.tensorflow as hvd
    from ringreduce.tensorflow import elastic
    hvd.init()
    weights, step = tf.Variable([1.0 + hvd.rank()]), tf.Variable(7)
    noise = tf.random.Generator.from_seed(0)
    state = elastic.TensorFlowState([weights], step=step, noise=noise)
    state.sync()
    drawn = float(noise.normal([]))
    weights.assign([9.0]), step.assign(9)
    state.restore()
    eager = [float(weights[0]), int(step), float(noise.normal([])) == drawn]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        old = tf.compat.v1.get_variable("old", initializer=3.0 + hvd.rank())
        session.run(old.initializer)
        session.graph.finalize()
        elastic.TensorFlowState(session=session).sync()
        report([*eager, float(session.run(old)), elastic.TensorFlowKerasState.__name__])
    """
    assert reports(ringrun("-np", "2", *python(code))) == [[1.0, 7, True, 3.0, "KerasState"]] * 2
