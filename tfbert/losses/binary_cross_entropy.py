"""Cross-entropy of a yes or no for each label, as a mean over the labels."""

import tensorflow as tf

from tfbert.losses import Loss, Target


def binary_cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """From labels and logits, both [rows, classes], to losses [rows]."""
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits), 1)


LOSS = Loss(Target.CLASSES, binary_cross_entropy)
