"""From the vectors of a sequence's tokens to one."""

import tensorflow as tf


def pool(vectors: tf.Tensor, mask: tf.Tensor, mode: str) -> tf.Tensor:
    """Float32 [rows, hidden], of the tokens in the mask [rows, length]. The modes are sentence-transformers'."""
    vectors, weights = tf.cast(vectors, tf.float32), tf.cast(mask, tf.float32)
    if mode == "max":
        return tf.reduce_max(tf.where(weights[..., None] > 0, vectors, tf.float32.min), 1)
    if mode in ("weightedmean", "lasttoken"):
        weights *= tf.range(1, tf.shape(mask)[1] + 1, dtype=tf.float32)
    if mode in ("cls", "lasttoken"):
        return tf.gather(vectors, tf.argmax(weights, 1), batch_dims=1)
    total = tf.reduce_sum(weights, 1, keepdims=True)
    divisor = tf.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
    return tf.math.divide_no_nan(tf.reduce_sum(vectors * weights[..., None], 1), divisor)
