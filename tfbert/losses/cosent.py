"""CoSENT (Su, 2022): log(1 + the sum of exp(scale x (a - b))), over all cosines a whose score is below that of b."""

from collections.abc import Mapping

import tensorflow as tf

from tfbert.losses import Loss, Target


def cosent(vectors: tf.Tensor, batch: Mapping[str, tf.Tensor], scale: float, rows: slice) -> tf.Tensor:
    """The arguments are those of `contrastive`, with a scored pair in each group. `rows` are always all of them."""
    is_pair = batch["has_text"][:, 1] > 0
    scores = tf.where(is_pair, batch["score"], float("inf"))
    order = tf.argsort(scores, stable=True)
    ranked = tf.gather(scores, order)
    lower_pairs = tf.searchsorted(ranked, ranked, side="left")  # How many pairs have a lower score.
    cosines = tf.gather(tf.reduce_sum(vectors[:, 0] * vectors[:, 1], 1), order)
    logits = tf.cast(scale * cosines, tf.float64)  # In float64 no exponential overflows, at any --scale.
    sum_below = tf.gather(tf.cumsum(tf.exp(logits), exclusive=True), lower_pairs)
    terms = tf.where((lower_pairs > 0) & tf.gather(is_pair, order), sum_below * tf.exp(-logits), 0)
    return tf.cast(tf.math.log1p(tf.reduce_sum(terms)), tf.float32)


LOSS = Loss(Target.SCORED_PAIRS, cosent, is_sum_of_rows=False)
