"""Classify scikit-learn's handwritten digits with a GradientTape.

ringrun -np 2 python examples/tensorflow_tape.py
"""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ringreduce.tensorflow as hvd

STEPS = 400
TOTAL_BATCH = 64

hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32")
train_x, test_x, train_y, test_y = train_test_split(images, labels, stratify=labels, random_state=0)
dataset = tf.data.Dataset.from_tensor_slices((train_x, train_y)).shard(hvd.size(), hvd.rank())
dataset = dataset.shuffle(len(train_x), seed=hvd.rank()).repeat().batch(max(TOTAL_BATCH // hvd.size(), 1))

keras.utils.set_random_seed(hvd.rank())
model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)])
optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, STEPS))
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
hvd.broadcast_variables(model.weights, root_rank=0)


@tf.function
def train(x, y):
    with tf.GradientTape() as tape:
        loss = cross_entropy(y, model(x, training=True))
    tape = hvd.DistributedGradientTape(tape)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return hvd.allreduce(loss)


for step, batch in enumerate(dataset.take(STEPS), 1):
    mean_loss = train(*batch)
    if hvd.rank() == 0 and step % 100 == 0:
        print(f"step {step}  loss {mean_loss:.4f}")

if hvd.rank() == 0:
    accuracy = (model(test_x).numpy().argmax(1) == test_y).mean()
    print(f"held-out accuracy {accuracy:.2%} with {hvd.size()} ranks")
