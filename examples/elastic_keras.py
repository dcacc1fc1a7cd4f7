"""Classify scikit-learn's handwritten digits with Keras, and go on when a rank or a host is lost.

ringrun -np 3 --min-np 1 python examples/elastic_keras.py

Kill one of the ranks while it runs. With `--state-dir DIR`, stop the whole job and start it again.
"""

import keras
from sklearn.datasets import load_digits

import ringreduce.keras as hvd
from ringreduce.keras import elastic

EPOCHS = 10
HELD_OUT = 300

hvd.init()
keras.utils.set_random_seed(hvd.rank())
digits = load_digits()
images, labels = digits.data / 16, digits.target
share = (len(labels) - HELD_OUT) // hvd.size()  # fit() needs as many steps on every rank.
own = slice(HELD_OUT + hvd.rank() * share, HELD_OUT + (hvd.rank() + 1) * share)

layers = keras.layers
model = keras.Sequential(
    [keras.Input([64]), layers.Dense(256, "relu"), layers.Dropout(0.2), layers.Dense(10, "softmax")]
)
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.005)), "sparse_categorical_crossentropy")


@elastic.run
def train(state):
    model.fit(
        images[own],
        labels[own],
        batch_size=16,
        shuffle=False,  # A relaunch passes over the batches that are done, so their order must repeat.
        initial_epoch=state.epoch,
        epochs=EPOCHS,
        verbose=2 if hvd.rank() == 0 else 0,
        callbacks=[
            elastic.CommitStateCallback(state, batches_per_commit=5),
            elastic.UpdateBatchStateCallback(state),
            elastic.UpdateEpochStateCallback(state),
        ],
    )


train(elastic.KerasState(model, epoch=0, batch=0))
if hvd.rank() == 0:
    predicted = model.predict(images[:HELD_OUT], verbose=0).argmax(1)
    print(f"held-out accuracy {(predicted == labels[:HELD_OUT]).mean():.2%}")
