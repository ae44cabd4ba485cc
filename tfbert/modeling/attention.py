"""Attention, for every family and every way to batch."""

import tensorflow as tf

from tfbert.modeling.dropout import dropout, fold
from tfbert.modeling.products import product
from tfbert.modeling.segments import Segments


def attend(
    query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, segments: Segments, heads: int, rate: float = 0, site: str = ""
) -> tf.Tensor:
    """Each query attends to the tokens of its own sequence. Returns [queries, hidden].

    Args:
        query: [queries, hidden], of all tokens or of `segments.wanted`.
        key, value: [tokens, hidden].
        segments: Says which tokens make a sequence.
        heads: Into how many parts `hidden` is split.
        rate, site: For the dropout of the weights.
    """
    rows, width = tf.shape(segments.mask)[0], query.shape[-1] // heads

    def by_head(x: tf.Tensor) -> tf.Tensor:  # [rows, heads, tokens of a row, width]
        return tf.transpose(tf.reshape(x, [rows, -1, heads, width]), [0, 2, 1, 3])

    query, key, value = segments.queries_in_rows(query), segments.in_rows(key), segments.in_rows(value)
    scores = product(by_head(query * width**-0.5), by_head(key), transpose_y=True, widens=True)
    weights = tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32) + segments.mask[:, None]), value.dtype)
    if segments.keys is not None:
        keys = fold(tf.reshape(segments.queries_in_rows(segments.keys), [rows, 1, -1]), tf.range(heads)[:, None])
        weights = dropout(weights, keys, site, rate, segments.key_positions)
    attended = product(weights, by_head(value), transpose_y=False, widens=False)
    return segments.queries_from_rows(tf.reshape(tf.transpose(attended, [0, 2, 1, 3]), [-1, heads * width]))
