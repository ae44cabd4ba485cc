"""A request's strings, made valid and bounded before anything else reads them."""

import functools
from collections.abc import Callable

import tensorflow as tf

from tfbert.text import Tokenizer
from tfbert.text.framing import Runs

_NO_LIMIT = 2**28


class Strings:
    """A batch of strings. Invalid UTF-8 becomes U+FFFD, and only `limit` characters of each are read.

    Attributes:
        cut: For each text, whether it went on past the limit.
        strings: What is read of each.
    """

    def __init__(self, strings: tf.Tensor, limit: int | None = None) -> None:
        limit = limit or _NO_LIMIT
        start = tf.strings.substr(strings, 0, 4 * limit + 1)  # No character has more than four bytes.
        self._points = Runs.of(tf.strings.unicode_decode(start, "UTF-8", errors="replace"))
        self.cut = self._points.lengths > limit
        self.strings = _encode(self._points.clipped(limit))

    def substrings(self, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
        """For offsets of shape [texts, n], characters `starts[i, j]` to `ends[i, j]` of text i."""
        texts = tf.zeros_like(starts) + tf.range(tf.shape(starts)[0])[:, None]
        flat = (tf.reshape(values, [-1]) for values in (texts, starts, ends - starts))
        return tf.reshape(_encode(self._points.part(*flat)), tf.shape(starts))


class Texts(Strings):
    """Strings with their tokens."""

    def __init__(self, strings: tf.Tensor, tokenizer: Tokenizer, limit: int | None = None) -> None:
        super().__init__(strings, limit)
        self.vocabulary = tokenizer.vocabulary
        self._tokenizer = tokenizer

    def rewritten(self, change: Callable[[tf.Tensor], tf.Tensor]) -> "Texts":
        """The texts after a change to their strings, such as a prompt put before them."""
        return Texts(change(self.strings), self._tokenizer)

    @functools.cached_property
    def ids(self) -> Runs:
        return Runs.of(self._tokenizer.tokenize(self.strings))

    def spans(self, signs_apart: bool = False) -> list[Runs]:
        """The parts of the tokenizer's `Spans`. Equal texts share their values."""
        distinct, places = tf.unique(self.strings)
        found = map(Runs.of, self._tokenizer.tokenize_with_spans(distinct, signs_apart))
        return [runs.part(places, 0, tf.gather(runs.lengths, places)) for runs in found]


def _encode(points: Runs) -> tf.Tensor:
    return tf.strings.unicode_encode(points.ragged(), "UTF-8")
