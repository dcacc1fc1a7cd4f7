"""Each private name of Keras's still does what ringreduce/keras/internals.py says."""

import keras
import numpy as np
import pytest

from ringreduce.keras import internals


def test_passes_and_their_sums():
    first, second = keras.Variable([0.0]), keras.Variable([0.0, 0.0])
    optimizer = keras.optimizers.SGD(1.0, gradient_accumulation_steps=3)
    internals.build(optimizer, [first, second])
    optimizer.apply([keras.ops.ones(1), 2 * keras.ops.ones(2)])
    assert list(map(id, internals.variables_to_train(optimizer))) == [id(first), id(second)]
    assert (int(internals.passes_made(optimizer)), int(optimizer.iterations)) == (1, 0)
    assert internals.accumulator(optimizer, second) is internals.accumulators(optimizer)[1]
    assert float(internals.accumulator(optimizer, second)[0]) == 2


@pytest.mark.parametrize("kind", [keras.optimizers.SGD, keras.optimizers.RMSprop])
def test_a_velocity_has_the_learning_rate_in_it(kind):
    weight, optimizer = keras.Variable([0.0]), kind(0.25, momentum=0.5)
    optimizer.apply([keras.ops.ones(1)], [weight])
    (velocity,) = internals.velocities(optimizer)
    assert abs(float(velocity[0])) == pytest.approx(-float(weight[0])) != 0


def test_models_and_their_layers():
    inner = keras.Sequential([dense := keras.layers.Dense(1)])
    model, callback = keras.Sequential([inner]), keras.callbacks.Callback()
    callback.set_model(model)
    model.compile("sgd", "mse")
    assert internals.model_of(callback) is model and internals.layers_of(model) == [inner, dense]
    assert not internals.is_built(model)
    batch = keras.ops.convert_to_tensor(np.ones((2, 3), np.float32)), keras.ops.ones((2, 1))
    assert internals.build_from(model, batch) and internals.is_built(model) and model.optimizer.built
