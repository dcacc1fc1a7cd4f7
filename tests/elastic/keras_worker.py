"""Trains with Keras. Rank 0 dies once at each epoch and batch that a file in the given folder names."""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np

import ringreduce.keras as hvd
from ringreduce.keras import elastic

hvd.init()
keras.utils.set_random_seed(hvd.rank())
x, y = np.random.random((20, 3)), np.random.random((20, 1))
layers = [keras.Input([3]), keras.layers.Dense(8), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
model = keras.Sequential(layers)
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse")
state = elastic.KerasState(model, epoch=0, batch=0)
folder = Path(sys.argv[1])


def die_once(index, logs):
    marker = folder / f"die at {state.epoch} {state.batch}"
    if hvd.rank() == 0 and marker.exists():
        marker.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


@elastic.run
def train(state):
    print(f"from {state.epoch} {state.batch}")
    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_begin=die_once, on_epoch_end=die_once),
        elastic.CommitStateCallback(state),
        elastic.UpdateBatchStateCallback(state),
        elastic.UpdateEpochStateCallback(state),
    ]
    model.fit(x, y, batch_size=4, epochs=3 - state.epoch, shuffle=False, verbose=0, callbacks=callbacks)


train(state)
weights = np.concatenate([each.ravel() for each in model.get_weights()])
print(f"result {int(model.optimizer.iterations.numpy())} {weights.tobytes().hex()}")
