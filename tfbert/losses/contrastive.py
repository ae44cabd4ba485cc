"""Cross-entropy of each anchor's positive among all positives and negatives of the batch, as a mean over the pairs."""

from collections.abc import Mapping

import tensorflow as tf

from tfbert.losses import Loss, Target

EXCLUDED = -1e9  # Added to a logit, it takes that candidate out of the softmax.


def contrastive(vectors: tf.Tensor, batch: Mapping[str, tf.Tensor], scale: float, rows: slice) -> tf.Tensor:
    """The part of the batch's loss that the anchors in `rows` make.

    Args:
        vectors: [groups, width, dimensions], of length 1. A group is an anchor, its positive and then its negatives.
        batch: `has_text` [groups, width] marks the places that hold a text, and `text` numbers equal texts alike.
            Scored pairs also have a `score` [groups].
        scale: Cosines are multiplied by it.
        rows: Some of the groups.
    """
    groups, width, dimensions = vectors.shape
    candidates = tf.reshape(vectors[:, 1:], [-1, dimensions])
    cosines = tf.matmul(vectors[rows, 0], candidates, transpose_b=True)  # [rows, candidates]
    answers = tf.range(groups)[rows] * (width - 1)
    is_answer = answers[:, None] == tf.range(groups * (width - 1))
    offsets = tf.where(_is_no_negative(batch, rows) & ~is_answer, EXCLUDED, 0.0)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(answers, scale * cosines + offsets)
    is_pair = tf.cast(batch["has_text"][:, 1] > 0, tf.float32)
    weights = tf.math.divide_no_nan(is_pair, tf.reduce_sum(is_pair))
    return tf.reduce_sum(losses * weights[rows])


def _is_no_negative(batch: Mapping[str, tf.Tensor], rows: slice) -> tf.Tensor:
    """[rows, candidates]: an empty place, the anchor's own text, or a text that the batch pairs with that text."""
    texts = batch["text"]
    anchors = texts[:, 0]
    candidates = tf.reshape(texts[:, 1:], [-1])
    has_same_anchor = tf.cast(anchors[:, None] == anchors[rows], tf.int32)  # [groups, rows]
    is_positive = tf.math.unsorted_segment_max(has_same_anchor, texts[:, 1], tf.size(texts) + 1) > 0  # [texts, rows]
    is_empty = tf.reshape(batch["has_text"][:, 1:], [-1]) == 0
    return tf.transpose(tf.gather(is_positive, candidates)) | (anchors[rows, None] == candidates) | is_empty


LOSS = Loss(Target.PAIRS, contrastive)
