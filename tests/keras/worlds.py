"""A small model and its data, for one rank or for one process that has all the ranks' batches."""

import keras
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import ringreduce

STEPS, ROWS = 4, 4


def network(seed, embedding=False, normalization=None, built=True, kind=keras.Sequential):
    def start(offset):
        return keras.initializers.RandomNormal(stddev=0.5, seed=10 * seed + offset)

    layers = [keras.Input((4,))] if built else []
    if embedding:
        layers += [
            keras.layers.Lambda(lambda x: keras.ops.cast(keras.ops.abs(x) * 2, "int32"), output_shape=(4,)),
            keras.layers.Embedding(12, 2, start(1)),
            keras.layers.Flatten(),
        ]
    layers.append(keras.layers.Dense(5, "tanh", kernel_initializer=start(2)))
    if normalization:
        layers.append(normalization())
    return kind([*layers, keras.layers.Dense(2, kernel_initializer=start(3))])


def batches(rank=None, passes=1):
    """A rank's share of each step's batch, cut into `passes`; or the whole batches."""
    steps = np.random.default_rng(0).normal(size=(STEPS, ringreduce.size(), ROWS, 6)).astype(np.float32)
    rows = steps.reshape(STEPS, -1, 6) if rank is None else steps[:, rank].reshape(STEPS * passes, -1, 6)
    return [(each[:, :4], each[:, 4:]) for each in rows]


def assert_alike(ours, alone, tolerance=2e-5):
    """Close to one process's weights, and the same bits on every rank."""
    for own, expected, roots in zip(ours, alone, ringreduce.broadcast_object(ours), strict=True):
        assert_allclose(own, expected, rtol=tolerance, atol=tolerance)
        assert_array_equal(own, roots)
