"""Each way to train ends on the weights that one process gets from the combined batches."""

import importlib
import sys

import keras
import numpy as np
import pytest
from keras.optimizers import SGD, Adam
from numpy.testing import assert_allclose

import ringreduce.keras as hvd
from tests.keras.worlds import STEPS, assert_alike, batches, network

pytestmark = pytest.mark.usefixtures("job")
BACKEND = keras.backend.backend()
CAN_SAVE = not np.__version__.startswith("1.")


def can_compile():
    return BACKEND == "tensorflow" and not sys.modules["tensorflow"].__version__.startswith("2.16")


def fit(model, optimizer, data, callbacks=(), epochs=1, initial_epoch=0, **options):
    if optimizer is not None:
        model.compile(optimizer, "mse", **options)
    x, y = map(np.concatenate, zip(*data, strict=True))
    model.fit(
        x, y, len(x) // len(data), epochs, 0, list(callbacks), shuffle=False, initial_epoch=initial_epoch
    )
    return model.get_weights()


def fit_together(model, optimizer, callbacks=(), passes=1, **options):
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), *callbacks]
    return fit(model, optimizer, batches(hvd.rank(), passes), callbacks, **options)


@pytest.fixture(scope="module")
def alone(job):
    return fit(network(0), SGD(0.1, 0.9), batches())


@pytest.fixture(scope="module")
def alone_with_clipping(job):
    return fit(network(0), SGD(0.1, 0.9, clipnorm=0.5), batches())


@pytest.fixture(scope="module")
def alone_without_momentum(job):
    return fit(network(0), SGD(0.1), batches())


def test_importing_needs_only_the_back_end_in_use():
    hvd.DistributedOptimizer(SGD())
    assert ("tensorflow" in sys.modules) == (BACKEND == "tensorflow")


@pytest.mark.parametrize(
    "options",
    [{}, {"run_eagerly": True}, {"jit_compile": True}, {"steps_per_execution": 2}],
    ids=lambda options: next(iter(options), "default"),
)
def test_fit(alone, options):
    if "jit_compile" in options and not can_compile():
        pytest.skip("JAX compiles by default, and this PyTorch or TensorFlow cannot")
    if "steps_per_execution" in options and BACKEND == "torch":
        pytest.skip("Keras does not have it on PyTorch")
    optimizer = hvd.DistributedOptimizer(SGD(0.1 / hvd.size(), 0.9), op=hvd.Sum)
    assert_alike(fit_together(network(hvd.rank()), optimizer, **options), alone)


def test_a_model_that_fit_builds(alone):
    assert_alike(
        fit_together(network(hvd.rank(), built=False), hvd.DistributedOptimizer(SGD(0.1, 0.9))), alone
    )


def test_wrapping_twice_reduces_once(alone):
    optimizer = SGD(0.1 / hvd.size(), 0.9)
    for _ in range(2):
        optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
    assert_alike(fit_together(network(hvd.rank()), optimizer), alone)


def test_clipping_and_embeddings():
    def adam():
        return Adam(0.01, global_clipnorm=0.1, epsilon=1e-3)

    ours = fit_together(
        network(hvd.rank(), embedding=True), hvd.DistributedOptimizer(adam(), sparse_as_dense=True)
    )
    plain = adam()
    if BACKEND == "tensorflow":  # Its Adam squares repeated rows before it adds them up.
        apply, dense = plain.apply, sys.modules["tensorflow"].convert_to_tensor
        plain.apply = lambda gradients, variables: apply(list(map(dense, gradients)), variables)
    assert_alike(ours, fit(network(0, embedding=True), plain, batches()))


@pytest.mark.parametrize("way", ["Keras's", "summed", "averaged"])
def test_accumulation(way, alone_with_clipping):
    if way == "Keras's":
        optimizer = hvd.DistributedOptimizer(SGD(0.1, 0.9, clipnorm=0.5, gradient_accumulation_steps=2))
    else:
        times = 2 if way == "summed" else 1
        options = {"backward_passes_per_step": 2, "average_aggregated_gradients": way == "averaged"}
        optimizer = hvd.DistributedOptimizer(SGD(0.1 / times, 0.9, clipnorm=0.5 * times), **options)
    ours = fit_together(network(hvd.rank()), optimizer, passes=2)
    assert_alike(ours, alone_with_clipping)


@pytest.mark.parametrize(("transport", "errors"), [("shared_memory", (0, 1e-6)), ("ring", (1e-5, 2e-3))])
def test_compression_rounds_between_hosts_only(transport, errors, monkeypatch):
    hvd.shutdown()
    monkeypatch.setenv("RINGREDUCE_TRANSPORT", transport)
    hvd.init()
    terms = np.random.default_rng(0).random((hvd.size(), 128, 128), "float32")
    variable = keras.Variable(np.zeros_like(terms[0]))
    optimizer = hvd.DistributedOptimizer(SGD(1.0), compression=hvd.Compression.fp16)
    optimizer.apply([keras.ops.convert_to_tensor(terms[hvd.rank()])], [variable])
    hvd.shutdown()
    monkeypatch.undo()
    hvd.init()
    assert errors[0] <= abs(variable.numpy() + terms.mean(0)).max() <= errors[1]


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    def train(model, optimizer, data, spoilt, callbacks=()):
        if spoilt:
            data[1][1][-1] = 1e4
        weights = fit(model, optimizer, data, callbacks)
        assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        return weights, float(model.optimizer.dynamic_scale.numpy()), int(model.optimizer.iterations.numpy())

    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        own, whole = network(hvd.rank()), network(0)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    broadcast = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    is_last = hvd.rank() == hvd.size() - 1
    ours, *state = train(own, hvd.DistributedOptimizer(SGD(0.1)), batches(hvd.rank()), is_last, broadcast)
    expected, *expected_state = train(whole, SGD(0.1), batches(), True)
    assert state == expected_state == [2**14, STEPS - 1]
    assert_alike(ours, expected, tolerance=3e-3)


def test_a_bare_apply_with_missing_gradients():
    used, rare, unused = variables = [keras.Variable(np.ones(2, np.float32)) for _ in range(3)]
    optimizer = hvd.DistributedOptimizer(SGD(1.0, weight_decay=0.5))
    gradient = keras.ops.full((2,), float(hvd.rank() + 1))
    sometimes = gradient if hvd.rank() == 0 else gradient * 0 if BACKEND == "jax" else None
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        optimizer.apply_gradients(zip([gradient, sometimes, None], variables, strict=True))
    expected = [0.5 - (hvd.size() + 1) / 2, 0.5 - 1 / hvd.size(), 1]
    assert_allclose([each.numpy()[0] for each in (used, rare, unused)], expected, atol=1e-6)


@pytest.mark.skipif(BACKEND == "jax", reason="its default train_step is already the stateless one")
def test_a_custom_train_step(alone):
    class Custom(keras.Sequential):
        def train_step(self, data):
            def loss():
                return keras.ops.mean(keras.ops.square(self(data[0]) - data[1]))

            if BACKEND == "torch":
                gradients = sys.modules["torch"].autograd.grad(loss(), [v.value for v in self.weights])
                with sys.modules["torch"].no_grad():
                    self.optimizer.apply(gradients, self.weights)
                return {}
            with sys.modules["tensorflow"].GradientTape() as tape:
                value = loss()
            self.optimizer.apply(tape.gradient(value, self.weights), self.weights)
            return {"loss": value}

    assert_alike(
        fit_together(network(hvd.rank(), kind=Custom), hvd.DistributedOptimizer(SGD(0.1, 0.9))), alone
    )


@pytest.mark.skipif(BACKEND != "tensorflow", reason="elsewhere fit() builds every model")
def test_a_model_that_only_its_train_step_can_build():
    class Holder(keras.Model):
        def train_step(self, data):
            with sys.modules["tensorflow"].GradientTape() as tape:
                loss = keras.ops.mean(self.held(data[0]) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    model = Holder()
    model.held = network(hvd.rank(), built=False)
    ours = fit_together(model, hvd.DistributedOptimizer(SGD(0.1, 0.9)))
    assert len(ours) == 4
    assert_alike(ours, hvd.broadcast_object(ours))


def test_local_layers_stay_local():
    model = network(hvd.rank())
    optimizer = hvd.PartialDistributedOptimizer(SGD(0.1, 0.9), local_layers=model.layers[-1])
    everyone = hvd.allgather_object(fit_together(model, optimizer))
    assert [np.array_equal(ours, theirs) for ours, theirs in zip(*everyone[:2], strict=True)] == [1, 1, 0, 0]


def test_a_rank_outside_the_process_set_trains_alone():
    first = hvd.add_process_set([0])
    optimizer = hvd.DistributedOptimizer(SGD(0.1), process_set=first)
    ours = fit(network(0), optimizer, batches(hvd.rank()))
    assert_allclose(ours[0], fit(network(0), SGD(0.1), batches(hvd.rank()))[0], atol=1e-6)
    hvd.remove_process_set(first)


@pytest.mark.skipif(not CAN_SAVE, reason="this Keras cannot save with NumPy 1")
def test_saving_and_loading(tmp_path):
    model = network(hvd.rank())
    fit_together(model, hvd.DistributedOptimizer(SGD(0.1, 0.9)))
    model.save(tmp_path / "model.keras")
    if hvd.rank() == 0:
        resumed = fit_together(hvd.load_model(tmp_path / "model.keras"), None)
    else:
        resumed = fit_together(network(hvd.rank(), built=False), hvd.DistributedOptimizer(SGD(0.5, 0.9)))
    assert_alike(resumed, fit(network(0), SGD(0.1, 0.9), batches(), epochs=2))
    with pytest.raises(hvd.MismatchError, match=r"(?s)step 3.*load_model"):
        fit_together(keras.saving.load_model(tmp_path / "model.keras"), None)


@pytest.mark.skipif(not CAN_SAVE, reason="this Keras cannot save with NumPy 1")
def test_load_model_restores_the_options(tmp_path):
    model, path = network(hvd.rank()), tmp_path / "model.keras"
    options = {"op": hvd.Sum, "backward_passes_per_step": 2, "local_layers": model.layers[-1]}
    scaler = keras.optimizers.LossScaleOptimizer(SGD(0.02, 0.9))
    fit_together(model, hvd.DistributedOptimizer(scaler, scale_local_gradients=False, **options), passes=2)
    model.save(path)
    resumed, continued = (fit_together(each, None, passes=2) for each in (hvd.load_model(path), model))
    for ours, expected in zip(resumed, continued, strict=True):
        assert_allclose(ours, expected, atol=1e-6)

    first = hvd.add_process_set([0])
    hvd.DistributedOptimizer(model.optimizer, process_set=first)
    model.save(path)
    with pytest.raises(ValueError, match="Pass process_set"):
        hvd.load_model(path)
    hvd.load_model(path, process_set=first)
    hvd.remove_process_set(first)


def test_a_missing_wrapper_is_noticed_in_a_short_fit():
    with pytest.raises(hvd.MismatchError, match="DistributedOptimizer"):
        fit(
            network(0), SGD(0.1), batches(hvd.rank())[:2], [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
        )


def test_a_normalization_layer_uses_the_statistics_that_were_broadcast():
    def adapted(rank):
        layer = keras.layers.Normalization()
        layer.adapt(batches(rank)[0][0])
        return keras.Sequential([keras.Input((4,)), layer, network(rank)])

    if not CAN_SAVE:
        pytest.skip("this Keras cannot adapt with NumPy 1")
    ours = fit_together(adapted(hvd.rank()), hvd.DistributedOptimizer(SGD(0.1)))
    assert_alike(ours, fit(adapted(0), SGD(0.1), batches()))


def test_a_multi_optimizer():
    def multi(wrap=lambda part: part):
        parts = keras.optimizers.OptimizerMap(wrap(SGD(0.1)), {".*bias": wrap(SGD(0.05))})
        return keras.optimizers.MultiOptimizer(parts)

    expected = fit(network(0), multi(), batches())
    for optimizer in hvd.DistributedOptimizer(multi()), multi(hvd.DistributedOptimizer):
        assert_alike(fit_together(network(hvd.rank()), optimizer), expected)
    scaler = keras.optimizers.LossScaleOptimizer(multi(hvd.DistributedOptimizer))
    assert not scaler.check_finite([keras.ops.array([np.inf if hvd.rank() else 0.0])])
    with pytest.raises(ValueError, match="reduced twice"):
        hvd.DistributedOptimizer(multi(hvd.DistributedOptimizer))
    with pytest.raises(ValueError, match="cannot add up passes"):
        hvd.DistributedOptimizer(multi(), backward_passes_per_step=2)


@pytest.mark.parametrize("when", ["on_train_batch_end", "on_epoch_end"])
def test_one_rank_stops_all(when):
    model = network(hvd.rank())

    def stop(index, logs):
        model.stop_training = index == 1

    callbacks = [keras.callbacks.LambdaCallback(**{when: stop})] if hvd.rank() == 1 else []
    fit_together(model, hvd.DistributedOptimizer(SGD(0.1)), callbacks, epochs=5)
    assert int(model.optimizer.iterations.numpy()) == (2 if "batch" in when else 2 * STEPS)


@pytest.mark.parametrize("patience", [0, 9], ids=["it stops", "the epochs run out"])
def test_early_stopping_restores_the_best_weights_everywhere(patience, alone_without_momentum):
    stopping = keras.callbacks.EarlyStopping("loss", 99, patience, mode="min", restore_best_weights=True)
    optimizer = hvd.DistributedOptimizer(SGD(0.1))
    ours = fit_together(network(hvd.rank()), optimizer, [stopping] * (hvd.rank() == 0), epochs=5)
    assert_alike(ours, alone_without_momentum)


@pytest.mark.parametrize(
    "wrap", [lambda plain: plain, keras.optimizers.LossScaleOptimizer], ids=["plain", "scaled"]
)
def test_a_state_from_before_the_first_step_resets_the_optimizer(wrap):
    if BACKEND == "jax" and wrap is keras.optimizers.LossScaleOptimizer:
        pytest.skip("on JAX, Keras scales losses only in stateless code")
    model, optimizer = network(0), wrap(keras.optimizers.Adagrad(0.1))  # Its sums do not start at zero.
    state = hvd.elastic.KerasState(model, optimizer)
    stored = state.state_dict()

    def step():
        optimizer.apply([keras.ops.ones(each.shape) for each in model.weights], model.weights)
        return [np.asarray(each.numpy()).tolist() for each in model.weights + optimizer.variables]

    first = step()
    state.load_state_dict(stored)
    assert step() == first


def test_ranks_with_fewer_batches_can_join():
    optimizer = hvd.DistributedOptimizer(SGD(0.1))
    model = network(0)
    own = fit(model, optimizer, batches(hvd.rank())[: 1 + hvd.rank()])
    assert int(optimizer.iterations.numpy()) == 1 + hvd.rank()
    join = importlib.import_module("ringreduce.tensorflow").join if BACKEND == "tensorflow" else hvd.join
    assert join() == hvd.size() - 1
    assert int(optimizer.iterations.numpy()) == hvd.size()
    assert_alike(model.get_weights(), hvd.broadcast_object(own, hvd.size() - 1))


@pytest.mark.filterwarnings("ignore:Your input ran out of data", "ignore:`shuffle=True`")
@pytest.mark.parametrize("case", ["metrics are averaged", "lengths are unknown", "a rank stops"])
def test_epochs_of_different_lengths_end_together(case):
    fewest = STEPS - 1 if case == "metrics are averaged" else 1  # The replica check is at step 3.
    model, data = network(0), batches(hvd.rank())[: STEPS if hvd.rank() else fewest]
    model.compile(hvd.DistributedOptimizer(SGD(0.1, 0.9)), "mse")
    if case == "metrics are averaged":
        warm_up = hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2)
        fit(model, None, data, [hvd.callbacks.MetricAverageCallback(), warm_up], epochs=2)
        steps = 2 * STEPS
    elif case == "lengths are unknown":
        losses = model.fit((each for each in data), validation_data=batches()[0], verbose=0).history[
            "val_loss"
        ]
        assert hvd.allgather_object(losses) == [losses] * hvd.size()
        steps = STEPS
    else:
        stop = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", batch == 1)
        )
        fit(model, None, data, [hvd.callbacks.MetricAverageCallback(), stop], epochs=2)
        steps = 2
    assert int(model.optimizer.iterations.numpy()) == steps
    state = [np.asarray(each.numpy()) for each in model.weights + model.optimizer.variables]
    assert_alike(state, hvd.broadcast_object(state, hvd.size() - 1))


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="it has no steps_per_execution")
def test_warm_up_reaches_its_rate_with_several_steps_per_execution():
    model = network(0)
    model.compile(SGD(0.1), "mse", steps_per_execution=2)
    data = np.ones((5, 4), np.float32), np.ones((5, 2), np.float32)
    warm_up = hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2)
    history = model.fit(*data, batch_size=1, epochs=2, callbacks=[warm_up], verbose=0).history
    assert_allclose(history["lr"], [(0.1 + 0.1 / hvd.size()) / 2, 0.1], rtol=1e-6)
    model.fit(data[0][:4], data[1][:4], batch_size=1, epochs=2, callbacks=[warm_up], verbose=0)
    assert_allclose(model.history.history["lr"][-1], 0.1, rtol=1e-6)


def test_warm_up_schedule_and_metrics(tmp_path):
    model, rates = network(hvd.rank()), []

    def note_rate(batch, logs):
        rates.append(float(callbacks[0].model.optimizer.learning_rate.numpy()))  # JAX syncs.

    best = hvd.callbacks.BestModelCheckpoint("loss")
    best.filepath = tmp_path / "best.keras"
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(own=hvd.rank())),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=1),
        hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5, start_epoch=1),
        keras.callbacks.LambdaCallback(on_train_batch_begin=note_rate),
        best if CAN_SAVE else keras.callbacks.Callback(),
    ]
    ours = fit_together(model, hvd.DistributedOptimizer(SGD(0.1, 0.9)), callbacks, epochs=3)
    expected = [*np.linspace(0.1 / hvd.size(), 0.1, STEPS + 1)[1:], *[0.1] * STEPS, *[0.05] * STEPS]
    assert_allclose(rates, expected, rtol=1e-6)
    assert model.history.history["own"] == [(hvd.size() - 1) / 2] * 3
    assert_allclose(model.history.history["lr"], [0.1, 0.1, 0.05], rtol=1e-6)
    assert (tmp_path / "best.keras").exists() == CAN_SAVE

    # Corrected momentum is momentum on the gradients, with the rate applied afterwards.
    weights, velocities = network(0).get_weights(), [0] * 4
    for rate, (x, y) in zip(expected, batches() * 3, strict=True):
        hidden = np.tanh(x @ weights[0] + weights[1])
        error = (hidden @ weights[2] + weights[3] - y) / len(x)
        back = error @ weights[2].T * (1 - hidden**2)
        for index, gradient in enumerate([x.T @ back, back.sum(0), hidden.T @ error, error.sum(0)]):
            velocities[index] = 0.9 * velocities[index] + gradient
            weights[index] = weights[index] - rate * velocities[index]
    assert_alike(ours, weights)


def test_collectives_take_numbers_and_arrays():
    rank, size = hvd.rank(), hvd.size()
    results = [
        hvd.allreduce(float(rank)),
        hvd.allreduce(70000.0, op=hvd.Sum, compression=hvd.Compression.fp16),
        hvd.allgather([rank]),
        hvd.broadcast(rank, 1),
        hvd.reducescatter(np.arange(size, dtype=np.float32)),
    ]
    expected = [(size - 1) / 2, 70000 * size, list(range(size)), 1, [rank]]
    assert [np.asarray(each).tolist() for each in results] == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"op": hvd.Max}, "op=Average, Sum"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "unless op is Average"),
        ({"backward_passes_per_step": 0}, "1 or more"),
        ({"backward_passes_per_step": 3}, "only one of the two"),
        ({"local_layers": "dense"}, "Keras layer"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        hvd.DistributedOptimizer(SGD(gradient_accumulation_steps=2), **options)
