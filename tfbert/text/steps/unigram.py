"""The unigram model: each word is split into the pieces whose scores have the highest sum."""

import math
from collections.abc import Sequence

import tensorflow as tf

from tfbert.text.steps.flat import VECTOR, following, indices_of, iota, latest, previous, reached, spread
from tfbert.text.steps.trie import Trie

LONGEST_STRETCH = 2**14  # Characters. The search takes a round for each, so this bounds a request's time.
_UNKNOWN_PENALTY = 10.0


class Unigram:
    """Neighbours that are unknown make one `unknown` token."""

    def __init__(self, scored: Sequence[tuple[str, float]], unknown: int) -> None:
        tokens, scores = zip(*scored, strict=True)
        self._trie, self._scores = Trie(tokens), tf.constant(scores, tf.float64)
        self._unknown, self._unknown_score = unknown, min(scores) - _UNKNOWN_PENALTY

    def __call__(self, points: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For words of these lengths, one after the other: the pieces' ids, and the places where they begin."""
        words, places = spread(lengths)
        size = tf.size(points)
        starts, ends, ids = self._trie.all_matches(points, tf.gather(tf.cumsum(lengths), words))
        is_long = tf.gather(lengths > LONGEST_STRETCH, words)
        begins = _begins_stretch(places == 0, is_long, starts, ends)

        # Row i holds the pieces that end with character i, from the longest to that character alone.
        width = tf.maximum(tf.reduce_max(ends - starts), 1)
        cells = tf.stack([ends - 1, width - (ends - starts)], 1)
        lone = tf.range(width) == width - 1
        blank = tf.where(lone, tf.constant(self._unknown_score, tf.float64), -math.inf)
        scores = tf.tensor_scatter_nd_update(tf.tile(blank[None], [size, 1]), cells, tf.gather(self._scores, ids))
        ids = tf.tensor_scatter_nd_update(tf.fill([size, width], self._unknown), cells, ids)

        choices = _best_last_pieces(scores, indices_of(begins))
        firsts = iota(points) + 1 - (width - choices)
        lasts = reached(indices_of(following(begins, True)), tf.where(tf.gather(begins, firsts), size, firsts - 1))
        lasts = indices_of(lasts)
        ids, firsts = tf.gather_nd(ids, tf.stack([lasts, tf.gather(choices, lasts)], 1)), tf.gather(firsts, lasts)
        unknown = ids == self._unknown
        kept = indices_of(~(unknown & previous(unknown, False) & (tf.gather(places, firsts) > 0)))
        return tf.gather(ids, kept), tf.gather(firsts, kept)


def _begins_stretch(begins_word: tf.Tensor, is_long: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """A long word is cut where no piece lies across, and what is still too long at even steps."""
    size = tf.size(begins_word)
    opened, closed = (tf.math.unsorted_segment_sum(tf.ones_like(x), x, size + 1) for x in (starts + 1, ends))
    begins = begins_word | (is_long & (tf.cumsum(opened - closed)[:-1] == 0))
    return (iota(begins) - latest(begins)) % LONGEST_STRETCH == 0


def _best_last_pieces(scores: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    """Viterbi's search, in all stretches at once. For each character, the column of the best piece that it can end."""
    size, width = tf.shape(scores)[0], tf.shape(scores)[1]
    lengths, order = tf.math.top_k(following(starts, size) - starts, tf.size(starts))
    starts, rounds = tf.gather(starts, order), tf.reduce_sum(lengths[:1])
    running = tf.searchsorted(-lengths, -tf.range(rounds))  # The longest come first, so these are a prefix.

    def advance(done: tf.Tensor, recent: tf.Tensor, choices: tf.TensorArray) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        recent = recent[: running[done]]
        totals = recent + tf.gather(scores, starts[: running[done]] + done)
        recent = tf.concat([recent[:, 1:], tf.reduce_max(totals, 1, keepdims=True)], 1)
        return done + 1, recent, choices.write(done, tf.argmax(totals, 1, tf.int32))

    # The best sums up to each of the last `width` places.
    recent = tf.tile(
        tf.where(tf.range(width) == width - 1, tf.constant(0, tf.float64), -math.inf)[None], [tf.size(starts), 1]
    )
    choices = tf.TensorArray(tf.int32, rounds + 1, infer_shape=False, element_shape=VECTOR)
    start = (0, recent, choices.write(rounds, starts[:0]))
    shapes = (tf.TensorShape([]), tf.TensorShape([None, None]), tf.TensorShape(None))
    *_, choices = tf.while_loop(lambda done, *_: done < rounds, advance, start, shapes)
    places, stretches = spread(running)
    return tf.scatter_nd((tf.gather(starts, stretches) + places)[:, None], choices.concat(), [size])
