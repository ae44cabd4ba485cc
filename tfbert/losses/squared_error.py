"""The squared error of a predicted score. Scores that are far from 1 in size arrive standardised."""

import tensorflow as tf

from tfbert.losses import Loss, Target


def squared_error(labels: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """From labels and values, both [rows], to losses [rows]."""
    return tf.square(values - labels)


LOSS = Loss(Target.SCORE, squared_error)
