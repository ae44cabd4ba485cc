"""Attention, for every family and every way to batch."""

import tensorflow as tf

from tfbert.modeling.dropout import dropout, fold
from tfbert.modeling.long_rows import Keys, Queries, in_chunks, in_tiles
from tfbert.modeling.products import product
from tfbert.modeling.segments import Segments

_MASKED = -1e9  # Finite, so that a row of nothing but padding still gives finite numbers.


def attend(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    segments: Segments,
    heads: int,
    rate: float = 0,
    site: str = "",
    window: int | None = None,
    bias: tf.Tensor | None = None,
) -> tf.Tensor:
    """Each query attends to the tokens of its own sequence. Returns [queries, hidden].

    Args:
        query: [queries, hidden], of all tokens or of `segments.wanted`.
        key, value: [tokens, hidden].
        segments: Says which tokens make a sequence.
        heads: Into how many parts `hidden` is split.
        rate, site: For the dropout of the weights.
        window: How far a query sees each way. If all tokens are wanted, the cost grows only as the length does.
        bias: [2 * reach + 1, heads]: added to the scores of keys from `reach` or more before a query to as far after.
    """
    rows, width = tf.shape(segments.owners)[0], query.shape[-1] // heads

    def split(x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(x, [rows, -1, heads, width])

    def among(queries: Queries, keys: Keys, bias: tf.Tensor | None) -> tf.Tensor:
        scores = product(_by_head(queries.vectors), _by_head(keys.vectors), transpose_y=True, widens=True)
        scores = tf.cast(scores, tf.float32) + _offsets(queries, keys, window, bias)
        weights = tf.cast(tf.nn.softmax(scores), value.dtype)
        if queries.dropout_keys is not None:
            for_heads = fold(queries.dropout_keys[:, None], tf.range(heads)[:, None])
            weights = dropout(weights, for_heads, site, rate, keys.positions[:, None, None])
        return _by_head(product(weights, _by_head(keys.values), transpose_y=False, widens=False))

    drops = segments.keys is not None and rate > 0
    queries = Queries(
        split(segments.queries_in_rows(query) * width**-0.5),
        segments.query_owners,
        segments.query_places,
        tf.reshape(segments.queries_in_rows(segments.keys), [rows, -1]) if drops else None,
    )
    places = tf.range(tf.shape(segments.owners)[1])[None]
    keys = Keys(
        split(segments.in_rows(key)), split(segments.in_rows(value)), segments.owners, places, segments.key_positions
    )
    if not segments.is_long:
        attended = among(queries, keys, bias)
    elif window is not None and segments.wanted is None:
        attended = among(*in_tiles(queries, keys, window), bias)
    else:
        attended = in_chunks(among, queries, keys, bias)
    if segments.is_long:  # Both ways add queries at the end of a row.
        attended = split(attended)[:, : tf.shape(queries.vectors)[1]]
    return segments.queries_from_rows(tf.reshape(attended, [-1, heads * width]))


def _by_head(x: tf.Tensor) -> tf.Tensor:
    """Between [rows, tokens, heads, width] and [rows, heads, tokens, width]."""
    return tf.transpose(x, [0, 2, 1, 3])


def _offsets(queries: Queries, keys: Keys, window: int | None, bias: tf.Tensor | None) -> tf.Tensor:
    """What is added to the scores, broadcast against [rows, heads, queries, keys]."""
    visible = queries.owners[:, :, None] == keys.owners[:, None]
    if window is not None or bias is not None:
        distances = keys.places[:, None] - queries.places[:, :, None]
    if window is not None:
        visible &= tf.abs(distances) <= window
    offsets = tf.where(visible, 0.0, _MASKED)[:, None]
    if bias is None:
        return offsets
    reach = bias.shape[0] // 2
    return offsets + tf.transpose(tf.gather(bias, tf.clip_by_value(distances, -reach, reach) + reach), [0, 3, 1, 2])
