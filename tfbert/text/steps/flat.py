"""A batch of texts as one flat stream of characters, and the operations on int32 vectors that the steps are made of."""

from collections.abc import Callable
from typing import NamedTuple, Self

import tensorflow as tf

from tfbert.text.characters import CODE_POINTS

SCALAR = tf.TensorShape([])
VECTOR = tf.TensorShape([None])

# Marks are numbers past Unicode's end. No step changes one, or joins it with anything.
TEXT_START = CODE_POINTS
ADDED_TOKEN = TEXT_START + 1  # Plus the token's id.


class Stream(NamedTuple):
    """The characters of a batch of texts, each of which knows where it came from. Every field is [characters]."""

    points: tf.Tensor  # Code points and marks.
    starts: tf.Tensor  # With `ends`, the part of the decoded stream that each stands for.
    ends: tf.Tensor
    begins_word: tf.Tensor

    @classmethod
    def decode(cls, texts: tf.Tensor) -> Self:
        """The stream of UTF-8 strings [texts], with the mark TEXT_START in front of each."""
        decoded = tf.strings.unicode_decode(" " + texts, "UTF-8", errors="replace").with_row_splits_dtype(tf.int32)
        firsts = decoded.row_starts()
        points = placed(0 * firsts + TEXT_START, firsts, decoded.values)
        places = iota(points)
        return cls(points, places, places + 1, points < 0)

    @property
    def is_mark(self) -> tf.Tensor:
        return self.points >= TEXT_START

    def words(self) -> tuple[tf.RaggedTensor, tf.Tensor]:
        """The code points [words, (characters)] without the marks, and the place of each in the stream."""
        is_mark = self.is_mark
        places = indices_of(~is_mark)
        points, begins = gather_each(places, self.points, self.begins_word | previous(is_mark, True))
        return tf.RaggedTensor.from_row_starts(points, indices_of(begins), validate=False), places

    def take(self, places: tf.Tensor) -> Self:
        return type(self)(*gather_each(places, *self))

    def only(self, condition: tf.Tensor) -> Self:
        return self.take(indices_of(condition))

    def split_at(self, condition: tf.Tensor) -> Self:
        """The stream in which a word also begins wherever the condition holds."""
        return self._replace(begins_word=self.begins_word | condition)

    def expand(self, counts: tf.Tensor) -> tuple[Self, tf.Tensor, tf.Tensor]:
        """A stream of so many copies of each character, each copy's original, and its number among the copies."""
        originals, numbers = spread(counts)
        copies = self.take(originals)
        return copies._replace(begins_word=copies.begins_word & (numbers == 0)), originals, numbers

    def prefix(self, condition: tf.Tensor, point: int) -> Self:
        """The stream with `point` in front of each character that meets the condition."""
        copies, originals, numbers = self.expand(1 + tf.cast(condition, tf.int32))
        return copies._replace(points=tf.where(tf.gather(condition, originals) & (numbers == 0), point, copies.points))


Step = Callable[[Stream], Stream]


def iota(like: tf.Tensor) -> tf.Tensor:
    """0, 1, 2 and so on, as many as `like` has elements."""
    return tf.range(tf.size(like))


def indices_of(condition: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(tf.where(condition), [-1]), tf.int32)


def gather_each(places: tf.Tensor, *vectors: tf.Tensor) -> list[tf.Tensor]:
    return [tf.gather(vector, places) for vector in vectors]


def placed(values: tf.Tensor, places: tf.Tensor, among: tf.Tensor) -> tf.Tensor:
    """A copy of `among` that has the `values` at the `places`."""
    return tf.tensor_scatter_nd_update(among, tf.expand_dims(places, 1), values)


def count_at(places: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """For each number below `size`, how often it is among the `places`."""
    return tf.scatter_nd(tf.expand_dims(places, 1), tf.ones_like(places), [size])


def previous(values: tf.Tensor, first: int | bool) -> tf.Tensor:
    """For each place, the value before it. The first place gets `first`."""
    return tf.concat([[first], values], 0)[:-1]


def following(values: tf.Tensor, last: tf.Tensor | int | bool) -> tf.Tensor:
    """For each place, the value after it. The last place gets `last`."""
    return tf.concat([values, [last]], 0)[1:]


def count_so_far(condition: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(tf.cast(condition, tf.int32))


def latest(condition: tf.Tensor) -> tf.Tensor:
    """For each place, the last one up to it where the condition holds. It must hold at the first."""
    return tf.gather(indices_of(condition), count_so_far(condition) - 1)


def spread(counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For rows of so many elements, each element's row and its place in that row. Unlike `tf.repeat`, it is linear."""
    ends = tf.cumsum(counts)
    rows = tf.cumsum(count_at(ends, tf.reduce_sum(counts) + 1))[:-1]
    return rows, iota(rows) - tf.gather(ends - counts, rows)


def reached(firsts: tf.Tensor, successors: tf.Tensor) -> tf.Tensor:
    """Whether each place is on a chain from one of the `firsts`. A chain ends where the successor is the size.

    Each round doubles the stride, so a chain of any length takes few.
    """
    size = tf.size(successors)

    def double(found: tf.Tensor, strides: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
        more = tf.gather(strides, found)
        more = tf.gather(more, indices_of(more < size))
        return tf.concat([found, more], 0), tf.gather(strides, strides), tf.size(more) > 0

    start = (firsts, tf.concat([successors, [size]], 0), tf.size(firsts) > 0)
    found, _, _ = tf.while_loop(lambda found, strides, grew: grew, double, start, (VECTOR, VECTOR, SCALAR))
    return count_at(found, size) > 0


def utf8_widths(points: tf.Tensor) -> tf.Tensor:
    """The number of bytes of each code point."""
    return 1 + tf.searchsorted([0x80, 0x800, 0x10000], points, side="right")
