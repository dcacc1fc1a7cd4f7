"""Each way to train ends on the weights that one process gets from the combined batches."""

import gc
import sys

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ringreduce.tensorflow as hvd
from ringreduce.tensorflow.internals import VERSION
from tests.keras.worlds import STEPS, assert_alike, batches, network
from tests.tensorflow.modes import TF2, TRACED, traced

pytestmark = pytest.mark.usefixtures("job")
v1 = tf.compat.v1


def train(mode, model, optimizer, data, wrap=lambda tape: tape, change=lambda gradients: gradients):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        gradients = change(wrap(tape).gradient(loss, model.trainable_variables))
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    optimizer.build(model.trainable_variables)
    step = traced(mode, step)
    for x, y in data:
        step(tf.constant(x), tf.constant(y))
    return model.get_weights()


def replica(**options):
    model = network(hvd.rank(), **options)
    hvd.broadcast_variables(model.variables, root_rank=0)
    return model


def sgd(rate=0.1):
    return keras.optimizers.SGD(rate, momentum=0.9)


@pytest.mark.parametrize("mode", TF2)
@pytest.mark.parametrize(
    ("embedding", "options"),
    [(False, {"gradient_predivide_factor": 4}), (True, {}), (True, {"sparse_as_dense": True})],
    ids=["dense", "sparse", "sparse as dense"],
)
def test_tape(mode, embedding, options):
    def wrap(tape):
        return hvd.DistributedGradientTape(tape, **options)

    plain = keras.optimizers.SGD
    ours = train(mode, replica(embedding=embedding), plain(0.1), batches(hvd.rank()), wrap)
    assert_alike(ours, train("eager", network(0, embedding=embedding), plain(0.1), batches()))


@pytest.mark.parametrize("mode", TF2)
@pytest.mark.parametrize("path", ["optimizer", "both", "both, changed in between"])
def test_a_sum_is_taken_once(mode, path):
    def change(gradients):
        return [each * 0.5 for each in gradients] if "changed" in path else gradients

    def wrap(tape):
        return hvd.DistributedGradientTape(tape, op=hvd.Sum) if "both" in path else tape

    optimizer = hvd.DistributedOptimizer(sgd(0.1 / hvd.size()), op=hvd.Sum)
    if mode == "eager" and "changed" in path:  # Only a graph shows where a tensor comes from.
        with pytest.raises(tf.errors.InvalidArgumentError, match="Distribute only the tape or only"):
            train(mode, replica(), optimizer, batches(hvd.rank()), wrap, change)
        return
    ours = train(mode, replica(), optimizer, batches(hvd.rank()), wrap, change)
    assert_alike(ours, train("eager", network(0), sgd(), batches(), change=change))


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_a_tape_that_only_watches_does_not_stop_the_optimizer_from_reducing(mode):
    weight = tf.Variable([0.0, 0.0])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    optimizer.build([weight])

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight)
        hvd.DistributedGradientTape(tape).gradient(loss, weight)
        optimizer.apply([tf.one_hot(hvd.rank() % 2, 2)], [weight])

    traced(mode, step)()
    assert_allclose(weight, -np.bincount(np.arange(hvd.size()) % 2) / hvd.size(), rtol=1e-6)


@pytest.mark.parametrize("mode", TF2)
def test_fresh_gradients_that_are_equal_everywhere_are_not_taken_for_a_sum(mode):
    weight, optimizer = tf.Variable([0.0]), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    optimizer.build([weight])

    def step(fresh):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight)
        hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, weight)
        optimizer.apply([fresh], [weight])

    step = traced(mode, step)
    step(tf.zeros(1))
    with pytest.raises(tf.errors.InvalidArgumentError, match="equal on all ranks"):
        step(tf.ones(1))
    assert weight.numpy() == 0
    step(tf.constant([float(hvd.rank())]))
    assert weight.numpy() == -sum(range(hvd.size()))


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("inside", ["passes", "loss scale"])
def test_a_tapes_sum_is_recognised_inside_the_optimizer(mode, inside):
    weight, passes = tf.Variable([0.0]), 2 if inside == "passes" else 1
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.SGD(1.0), op=hvd.Sum, backward_passes_per_step=passes
    )
    if inside == "loss scale":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=1.0)
    optimizer.build([weight])

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight)
        optimizer.apply(hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, [weight]), [weight])

    step = traced(mode, step)
    if (mode, inside) == ("eager", "loss scale"):  # It divides them.
        with pytest.raises(tf.errors.InvalidArgumentError, match="equal on all ranks"):
            step()
        return
    step(), step()
    assert weight.numpy() == -2 * hvd.size()


def test_large_gradients_that_differ_a_little_are_still_reduced():
    weight = tf.Variable(tf.zeros(1 << 18))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weight)
    noise = np.random.default_rng(hvd.rank()).normal(0, 0.02, weight.shape).astype(np.float32)
    gradient = hvd.DistributedGradientTape(tape).gradient(loss, weight) + noise
    hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)).apply([gradient], [weight])
    assert_alike([weight.numpy()], [-hvd.allreduce(gradient)])


def test_a_distributed_optimizer_goes_into_a_checkpoint(tmp_path):
    model, optimizer = replica(), hvd.DistributedOptimizer(sgd())
    train("function", model, optimizer, batches(hvd.rank()), hvd.DistributedGradientTape)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
    path = checkpoint.save(tmp_path / "step")
    optimizer.iterations.assign(0)
    checkpoint.restore(path)
    assert int(optimizer.iterations) == STEPS


def test_gradients_that_some_ranks_or_all_lack():
    sources = {
        name: tf.Variable(np.ones((3, 1), np.float32)) for name in ("first", "rows", "mixed", "nobody")
    }
    with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
        loss = tf.reduce_sum(tf.gather(sources["mixed"], [0]) if hvd.rank() else sources["mixed"])
        if hvd.rank() == 0:
            loss += tf.reduce_sum(sources["first"]) + tf.reduce_sum(tf.gather(sources["rows"], [2]))
    assert isinstance(tape, tf.GradientTape)
    gradients = tape.gradient(loss, sources)
    assert gradients.pop("nobody") is None
    assert isinstance(gradients["rows"], tf.IndexedSlices)
    dense = {name: tf.convert_to_tensor(each).numpy()[:, 0].tolist() for name, each in gradients.items()}
    assert dense == {"first": [1, 1, 1], "rows": [0, 0, 1], "mixed": [hvd.size(), 1, 1]}


def test_graphs_that_lack_different_gradients_raise():
    sources = [tf.Variable(1.0), tf.Variable(1.0)]

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = 2 * sources[hvd.rank() % 2]
        return hvd.DistributedGradientTape(tape).gradient(loss, sources)

    with pytest.raises(tf.errors.FailedPreconditionError, match="gradients"):
        step()


@pytest.mark.parametrize("mode", TF2)
def test_local_layers(mode):
    shared, local = tf.Variable(1.0), keras.layers.Dense(1, use_bias=False)
    local.build((None, 1))

    def step():
        with tf.GradientTape() as tape:
            loss = (shared + local(tf.ones((1, 1)))) * (hvd.rank() + 1)
        tape = hvd.PartialDistributedGradientTape(tape, local_layers=local)
        (own,), (common,) = tape.get_local_and_global_gradients(loss, [shared, local.kernel])
        return own[0][0, 0], common[0]

    assert_allclose(traced(mode, step)(), [(hvd.rank() + 1) / hvd.size(), (hvd.size() + 1) / 2], rtol=1e-6)


def test_the_last_layers_bucket_does_not_wait_for_the_first_layers_gradient():
    first, last = (tf.Variable(tf.ones((2900, 2900))) for _ in range(2))  # Each fills a bucket.

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(x @ first @ last)
        return hvd.DistributedGradientTape(tape).gradient(loss, [first, last])

    graph = step.get_concrete_function(tf.ones((1, 2900))).graph
    early, late = (op for op in graph.get_operations() if op.type == "RingreduceAllreduce")
    ancestors, frontier = set(), {early}
    while frontier:
        ancestors |= frontier
        frontier = {each for op in frontier for each in (*(t.op for t in op.inputs), *op.control_inputs)}
    assert late.inputs[0].op not in ancestors


@pytest.mark.parametrize("mode", TF2)
def test_a_forgotten_broadcast_is_noticed(mode):
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"(?s)step 3.*broadcast_variables"):
        train(mode, network(hvd.rank()), sgd(), batches(hvd.rank()), hvd.DistributedGradientTape)


@pytest.mark.parametrize("mode", TF2)
def test_sync_batch_normalization(mode):
    model = replica(normalization=hvd.SyncBatchNormalization)
    ours = train(mode, model, sgd(), batches(hvd.rank()), hvd.DistributedGradientTape)
    alone = network(0, normalization=keras.layers.BatchNormalization)
    assert_alike(ours, train("eager", alone, sgd(), batches()))


def test_sync_batch_normalization_weighs_samples_and_not_ranks():
    parts = [1000 + np.arange(3.0 * rank, dtype=np.float32).reshape(-1, 1) for rank in range(hvd.size())]
    layer = hvd.SyncBatchNormalization(momentum=0)
    layer(parts[hvd.rank()], training=True)
    everything = np.concatenate(parts)
    assert_allclose(layer.get_weights()[2:], [everything.mean(0), everything.var(0)], rtol=1e-5)


def train_v1(seed, data, distribute=None, bare=False):
    with tf.Graph().as_default():
        x, y = v1.placeholder(tf.float32, [None, 4]), v1.placeholder(tf.float32, [None, 2])
        weights = [v1.Variable(each) for each in network_values(seed)]
        loss = tf.reduce_mean(tf.square(tf.tanh(x @ weights[0]) @ weights[1] - y))
        optimizer = v1.train.MomentumOptimizer(0.1, 0.9)
        optimizer = distribute(optimizer) if distribute else optimizer
        pairs = (
            zip(tf.gradients(loss, weights), weights, strict=True)
            if bare
            else optimizer.compute_gradients(loss)
        )
        counter = v1.train.get_or_create_global_step()
        step = optimizer.apply_gradients(
            [(tf.clip_by_norm(g, 0.5), w) if not bare else (g, w) for g, w in pairs], counter
        )
        hooks = [hvd.BroadcastGlobalVariablesHook(0)] if distribute else []
        with v1.train.MonitoredTrainingSession(hooks=hooks) as session:
            for inputs, targets in data:
                session.run(step, {x: inputs, y: targets})
            assert session.run(counter) == len(data)
            return session.run(weights)


def network_values(seed):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype(np.float32) for shape in ((4, 5), (5, 2))]


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("passes", [1, 2])
def test_v1_optimizer_and_hook(bare, passes):
    def distribute(optimizer):
        return hvd.DistributedOptimizer(
            optimizer, backward_passes_per_step=passes, average_aggregated_gradients=True
        )

    ours = train_v1(hvd.rank(), batches(hvd.rank(), passes), distribute, bare)
    assert_alike(ours, train_v1(0, batches(), bare=bare))


@pytest.mark.parametrize("factor", [None, 0.5])
def test_one_v1_optimizer_applies_what_another_has_summed(factor):
    with tf.Graph().as_default():
        weight, sgd = v1.Variable(0.0), v1.train.GradientDescentOptimizer(1.0)
        first, second = (hvd.DistributedOptimizer(sgd, op=hvd.Sum) for _ in range(2))
        first.compute_gradients(weight * 2)
        ((gradient, _),) = first.compute_gradients(weight * 1)
        step = second.apply_gradients([(gradient * factor if factor else gradient, weight)])
        with v1.train.MonitoredTrainingSession() as session:
            session.run(step)
            assert session.run(weight) == -hvd.size() * (factor or 1)


@pytest.mark.parametrize("passes", [1, 2])
def test_v1_adasum_adds_orthogonal_steps_and_averages_equal_ones(passes):
    with tf.Graph().as_default():
        apart, alike = v1.Variable(np.ones(hvd.size(), np.float32)), v1.Variable([1.0])
        loss = tf.reduce_sum(apart * tf.one_hot(hvd.rank(), hvd.size())) + alike[0]
        sgd = v1.train.GradientDescentOptimizer(1.0)
        step = hvd.DistributedOptimizer(sgd, op=hvd.Adasum, backward_passes_per_step=passes).minimize(loss)
        with v1.train.MonitoredTrainingSession() as session:
            for _ in range(4):
                session.run(step)
            assert_allclose(np.concatenate(session.run([apart, alike])), -3, rtol=1e-6)


@pytest.mark.parametrize("mode", TRACED)
def test_steps_in_a_compiled_loop(mode):
    weight = tf.Variable(0.0)

    def loop():
        for _ in tf.range(STEPS):
            with tf.GradientTape() as tape:
                loss = weight * hvd.rank()
            weight.assign_add(hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, weight))

    traced(mode, loop)()
    assert float(weight) == STEPS * sum(range(hvd.size()))


def test_memory_is_flat_when_every_step_wraps_a_new_tape():
    weights = [tf.Variable(tf.ones((64, 64))) for _ in range(3)]

    def use_after(steps, wrap):
        for _ in range(steps):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(weights[0] @ weights[1] @ weights[2])
            wrap(tape).gradient(loss, weights)
        gc.collect()
        return np.array([psutil.Process().memory_info().rss, sys.getallocatedblocks()])

    before = use_after(200, hvd.DistributedGradientTape)
    between = use_after(2000, hvd.DistributedGradientTape)
    # TensorFlow 2.16's own tape leaks.
    plain = (use_after(2000, lambda tape: tape) - between) if VERSION < (2, 21) else 0
    grown_bytes, grown_objects = between - before - plain
    assert grown_bytes < 1 << 20
    assert grown_objects < 1000
