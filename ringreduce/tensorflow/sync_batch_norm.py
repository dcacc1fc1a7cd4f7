"""Batch normalization over the batches of all the ranks."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from ringreduce.collectives.ops import ReduceOp
from ringreduce.tensorflow.backend import as_written
from ringreduce.tensorflow.peers import Peers


@keras.saving.register_keras_serializable("ringreduce")
class SyncBatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """Batch normalization over all ranks. Every sample counts the same, whatever its batch's size."""

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused:
            raise ValueError("SyncBatchNormalization has no fused form. Leave out fused=True.")
        if not hasattr(keras.layers.BatchNormalization, "_moments"):
            raise NotImplementedError(
                f"SyncBatchNormalization does not know the BatchNormalization of Keras {keras.__version__}. "
                "Install Keras 3.16."
            )
        super().__init__(**kwargs)

    @as_written
    def _moments(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        def total(*tensors: Any) -> list[Any]:
            own = [tf.reduce_sum(each, axes, keepdims=True) for each in tensors]
            return Peers().allreduce(own, ReduceOp.Sum, 1, 1)

        axes = [axis for axis in range(inputs.shape.rank) if axis != self.axis % inputs.shape.rank]
        weights = tf.ones_like(inputs)
        if mask is not None:
            weights *= tf.cast(mask, inputs.dtype)[..., None]
        sums, counts = total(tf.math.multiply_no_nan(inputs, weights), weights)
        mean = tf.math.divide_no_nan(sums, counts)
        # A second round, because the mean of squares minus the squared mean cancels in float32.
        (squares,) = total(tf.square(tf.math.multiply_no_nan(inputs - tf.stop_gradient(mean), weights)))
        return tf.squeeze(mean, axes), tf.squeeze(tf.math.divide_no_nan(squares, counts), axes)
