"""Cross-entropy of a softmax over each query's documents, against their shares of its relevance."""

import tensorflow as tf

from tfbert.losses import Loss, Target


def listwise(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """From labels and logits, both [lists, width], to losses [lists]. A list with nothing relevant has none."""
    shares = tf.math.divide_no_nan(labels, tf.reduce_sum(labels, 1, keepdims=True))
    return -tf.reduce_sum(shares * tf.nn.log_softmax(logits), 1)


LOSS = Loss(Target.LISTS, listwise)
