"""Classify scikit-learn's handwritten digits with Keras's fit(), on any of its back ends.

KERAS_BACKEND=jax ringrun -np 2 python examples/keras_fit.py
"""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ringreduce.keras as hvd

EPOCHS = 15
TOTAL_BATCH = 64
RATE = 0.02

hvd.init()

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32")
train_x, test_x, train_y, test_y = train_test_split(images, labels, stratify=labels, random_state=0)
own = slice(hvd.rank(), len(train_x) - len(train_x) % hvd.size(), hvd.size())  # As many for every rank.

keras.utils.set_random_seed(hvd.rank())
model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])
optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(RATE))
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(
    train_x[own],
    train_y[own],
    batch_size=max(TOTAL_BATCH // hvd.size(), 1),
    epochs=EPOCHS,
    verbose=2 if hvd.rank() == 0 else 0,
    callbacks=[
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(RATE, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(RATE, 0.7, start_epoch=8),
    ],
)

if hvd.rank() == 0:
    _, accuracy = model.evaluate(test_x, test_y, verbose=0)
    print(f"held-out accuracy {accuracy:.2%} with {hvd.size()} ranks on {keras.backend.backend()}")
