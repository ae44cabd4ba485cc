"""A request's strings, made valid and bounded before anything else reads them."""

import functools

import tensorflow as tf

from tfbert.serving.rows import Runs
from tfbert.text import Tokenizer


class Texts:
    """A batch of strings in a graph. Invalid UTF-8 becomes U+FFFD, and only `limit` characters of each are read.

    Attributes:
        cut: For each text, whether it went on past the limit.
    """

    def __init__(self, strings: tf.Tensor, tokenizer: Tokenizer, limit: int) -> None:
        self.vocabulary, self._tokenizer = tokenizer.vocabulary, tokenizer
        start = tf.strings.substr(strings, 0, 4 * limit + 1)  # No character has more than four bytes.
        self._points = Runs.of(tf.strings.unicode_decode(start, "UTF-8", errors="replace"))
        self.cut = self._points.lengths > limit
        self._strings = _encode(self._points.clipped(limit))

    @functools.cached_property
    def ids(self) -> Runs:
        return Runs.of(self._tokenizer.tokenize(self._strings))

    def ids_and_offsets(self) -> tuple[Runs, tf.Tensor, tf.Tensor]:
        """The ids, and for each of their `values` its first character and the one after its last."""
        ids, starts, ends = self._tokenizer.tokenize_with_offsets(self._strings)
        return Runs.of(ids), starts.values, ends.values

    def substrings(self, texts: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
        """Characters `starts[i]` to `ends[i]` of text number `texts[i]`."""
        return _encode(self._points.part(texts, starts, ends - starts))


def _encode(points: Runs) -> tf.Tensor:
    return tf.strings.unicode_encode(points.ragged(), "UTF-8")
