"""WordPiece: each word is covered from the left by the longest pieces."""

from collections.abc import Sequence

import tensorflow as tf

from tfbert.text.steps.flat import indices_of, iota, reached, spread
from tfbert.text.steps.trie import Trie


class WordPiece:
    """A word that cannot be covered, or has more than `longest_word` characters, is the `unknown` token."""

    def __init__(self, tokens: Sequence[str], unknown: int, continuation: str, longest_word: int) -> None:
        entries = [(token, 0, index) for index, token in enumerate(tokens)]
        entries += [
            (token[len(continuation) :], 1, index) for token, _, index in entries if token.startswith(continuation)
        ]
        strings, roots, ids = zip(*(entry for entry in entries if entry[0]), strict=True)
        self._trie, self._ids = Trie(strings, roots), tf.constant([unknown, *ids])
        self._longest_word = longest_word

    def __call__(self, points: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For words of these lengths, one after the other: the pieces' ids, and the places where they begin."""
        words, places = spread(lengths)
        limits = tf.gather(tf.where(lengths > self._longest_word, 0, tf.cumsum(lengths)), words)
        ends, numbers = self._trie.longest_matches(points, limits, tf.cast(places > 0, tf.int32))
        successors = tf.where((ends > iota(points)) & (ends < limits), ends, tf.size(points))
        used = reached(indices_of(places == 0), successors)
        fails = tf.gather(tf.math.segment_max(tf.cast(used & (numbers < 0), tf.int32), words), words) > 0
        firsts = indices_of(tf.where(fails, places == 0, used))
        return tf.gather(self._ids, tf.gather(tf.where(fails, 0, numbers + 1), firsts)), firsts
