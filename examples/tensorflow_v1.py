"""Classify scikit-learn's handwritten digits with a v1 graph. Run it again to resume from its checkpoint.

ringrun -np 2 python examples/tensorflow_v1.py --checkpoints checkpoints
"""

import argparse

import numpy as np
import tensorflow.compat.v1 as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ringreduce.tensorflow as hvd

TOTAL_BATCH = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoints", default="checkpoints", help="a folder on rank 0's host")
parser.add_argument("--steps", type=int, default=400, help="including those of earlier runs")
options = parser.parse_args()

tf.disable_v2_behavior()
hvd.init()
tf.set_random_seed(hvd.rank())
random = np.random.default_rng(hvd.rank())

digits = load_digits()
train_x, test_x, train_y, test_y = train_test_split(
    digits.images[..., None] / 16, digits.target, stratify=digits.target, random_state=0
)


def convolution(x, channels, name):
    kernel = tf.get_variable(f"{name}/kernel", [3, 3, x.shape[-1], channels])
    bias = tf.get_variable(f"{name}/bias", [channels], initializer=tf.zeros_initializer())
    return tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME") + bias)


images, labels = tf.placeholder(tf.float32, [None, 8, 8, 1]), tf.placeholder(tf.int64, [None])
features = tf.nn.max_pool2d(convolution(convolution(images, 16, "first"), 32, "second"), 2, 2, "SAME")
logits = tf.reshape(features, [-1, 4 * 4 * 32]) @ tf.get_variable("classes", [4 * 4 * 32, 10])
loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), labels), tf.float32))

global_step = tf.train.get_or_create_global_step()
optimizer = hvd.DistributedOptimizer(tf.train.AdamOptimizer(0.005))
train = optimizer.minimize(loss, global_step)

config = tf.ConfigProto()
config.gpu_options.visible_device_list = str(hvd.local_rank())
with tf.train.MonitoredTrainingSession(
    checkpoint_dir=options.checkpoints if hvd.rank() == 0 else None,
    hooks=[hvd.BroadcastGlobalVariablesHook(0)],  # Passes on what rank 0 has restored.
    save_summaries_steps=None,
    save_summaries_secs=None,
    log_step_count_steps=None,
    config=config,
) as session:
    first = session.run(global_step)
    print(f"rank {hvd.rank()} starts at step {first}")
    for _ in range(first, options.steps):
        batch = random.integers(len(train_x), size=max(TOTAL_BATCH // hvd.size(), 1))
        session.run(train, {images: train_x[batch], labels: train_y[batch]})
    if hvd.rank() == 0:
        score = session.run(accuracy, {images: test_x, labels: test_y})
        print(f"held-out accuracy {score:.2%} with {hvd.size()} ranks")
