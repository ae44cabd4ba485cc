"""Cross-entropy of one class among all. It takes a class number and a row of logits for each text or token."""

import tensorflow as tf

from tfbert.losses import Loss, Target


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """From labels [...] and logits [..., classes] to losses [...]."""
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


LOSS = Loss(Target.CLASS, cross_entropy)
