"""How far a student is from its teacher. `--teacher` adds these terms to a run's loss, so `--loss` cannot name them."""

from collections.abc import Mapping

import tensorflow as tf

from tfbert.losses.contrastive import EXCLUDED


def softened_divergence(teacher: tf.Tensor, student: tf.Tensor, temperature: float) -> tf.Tensor:
    """From logits [..., classes] to their KL divergence at a temperature, times its square (Hinton et al., 2015)."""
    wanted = tf.nn.log_softmax(teacher / temperature)
    found = tf.nn.log_softmax(student / temperature)
    return temperature**2 * tf.reduce_sum(tf.exp(wanted) * (wanted - found), -1)


def similarity_divergence(vectors: tf.Tensor, batch: Mapping[str, tf.Tensor], scale: float, rows: slice) -> tf.Tensor:
    """How far each text's softmax over its cosines with all other texts is from the teacher's, as a mean over texts.

    The arguments are those of `contrastive`. The batch's `teacher_vector` may have another size than the vectors.
    """
    has_text = tf.reshape(batch["has_text"] > 0, [-1])
    places = tf.range(tf.size(has_text))
    own = tf.reshape(tf.reshape(places, batch["has_text"].shape)[rows], [-1])
    offsets = tf.where(has_text & (own[:, None] != places), 0.0, EXCLUDED)

    def log_softmax(units: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(units, [-1, units.shape[-1]])
        return tf.nn.log_softmax(scale * tf.matmul(tf.gather(flat, own), flat, transpose_b=True) + offsets)

    wanted = log_softmax(tf.math.l2_normalize(batch["teacher_vector"], -1))
    divergences = tf.reduce_sum(tf.exp(wanted) * (wanted - log_softmax(vectors)), 1)
    weights = tf.math.divide_no_nan(tf.cast(has_text, tf.float32), tf.math.count_nonzero(has_text, dtype=tf.float32))
    return tf.reduce_sum(divergences * tf.gather(weights, own))
