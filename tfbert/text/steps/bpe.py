"""Byte-pair encoding: neighbours merge in the order of their ranks."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tfbert.text.byte_tokens import BYTE_TOKENS
from tfbert.text.steps.flat import (
    VECTOR,
    Table,
    following,
    indices_of,
    iota,
    latest,
    pair_key,
    placed,
    previous,
    spread,
)

_NEVER = 2**31 - 1


class BytePairs:
    """Many pairs merge in each round, with the result of merging them one by one.

    A pair loses one of its halves only to a token that is made before the pair's turn. So it may merge as soon as no
    pair of a lower rank lies within a token's length of it, and a word's rounds do not grow with the word's length.
    This needs each merge to come after those that make its halves.
    """

    def __init__(self, ids: Mapping[str, int], merges: Sequence[Sequence[str]], unknown: int) -> None:
        self._byte_ids = tf.constant([ids.get(token, unknown) for token in BYTE_TOKENS])
        ranks = {(ids[first], ids[second]): rank for rank, (first, second) in enumerate(merges)}
        self._rank_of = Table.of_pairs(ranks, missing=_NEVER)
        self._merged = tf.constant([ids[first + second] for first, second in merges], tf.int32)
        self._longest = max((len(first + second) for first, second in merges), default=1)

    def __call__(self, points: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For words of so many bytes, one after the other: the pieces' ids, and the places where they begin."""
        words, places = spread(lengths)
        sizes = lengths // self._longest + 2  # Each word has blocks of a token's length, and an empty one after them.
        blocks, count = tf.gather(tf.cumsum(sizes) - sizes, words) + places // self._longest, tf.reduce_sum(sizes)

        def ranks_at(seconds: tf.Tensor, ids: tf.Tensor, firsts: tf.Tensor) -> tf.Tensor:
            """Of the pairs that these pieces end."""
            keys = pair_key(tf.gather(ids, tf.maximum(seconds - 1, 0)), tf.gather(ids, seconds))
            return tf.where(tf.gather(places, tf.gather(firsts, seconds)) > 0, self._rank_of(keys), _NEVER)

        def merge(ids: tf.Tensor, firsts: tf.Tensor, ranks: tf.Tensor) -> tuple[tf.Tensor, ...]:
            merges = _due(ranks, tf.gather(blocks, firsts), count)
            seconds, kept = indices_of(merges), indices_of(~merges)
            made, new_ids = seconds - 1 - iota(seconds), tf.gather(self._merged, tf.gather(ranks, seconds))
            ids, firsts = placed(new_ids, made, tf.gather(ids, kept)), tf.gather(firsts, kept)
            changed = tf.minimum(tf.concat([made, made + 1], 0), tf.size(ids) - 1)
            return ids, firsts, placed(ranks_at(changed, ids, firsts), changed, tf.gather(ranks, kept))

        ids, firsts = tf.gather(self._byte_ids, points), iota(points)
        start = (ids, firsts, ranks_at(firsts, ids, firsts))
        return tf.while_loop(lambda *state: tf.reduce_min(state[-1]) < _NEVER, merge, start, (VECTOR,) * 3)[:2]


def _due(ranks: tf.Tensor, blocks: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Which pairs merge now. Equal ones overlap, as in `aaaa`, and then every other one does, counted from the left."""
    lowest = tf.math.unsorted_segment_min(ranks, blocks, count)
    lowest = tf.minimum(lowest, tf.minimum(previous(lowest, _NEVER), following(lowest, _NEVER)))
    is_safe = (ranks == tf.gather(lowest, blocks)) & (ranks < _NEVER)
    leftmost = latest(ranks != previous(ranks, -1))
    return is_safe & tf.gather(is_safe, leftmost) & (tf.bitwise.bitwise_and(iota(ranks) - leftmost, 1) == 0)
