"""A batch of texts as one stream of characters, each of which knows where it came from."""

from typing import NamedTuple, Self

import tensorflow as tf

from tfbert.text.steps.flat import indices_of, iota, placed, previous, spread

# Marks are numbers past Unicode's end. No step changes one, or joins it with anything.
TEXT_START = 0x110000
ADDED_TOKEN = TEXT_START + 1  # Plus the token's id.


class Stream(NamedTuple):
    points: tf.Tensor  # Code points and marks.
    starts: tf.Tensor  # The part of the first stream that each stands for.
    ends: tf.Tensor
    begins_word: tf.Tensor

    @classmethod
    def decode(cls, texts: tf.Tensor) -> Self:
        decoded = tf.strings.unicode_decode(" " + texts, "UTF-8", errors="replace").with_row_splits_dtype(tf.int32)
        firsts = decoded.row_starts()
        points = placed(0 * firsts + TEXT_START, firsts, decoded.values)
        return cls(points, iota(points), iota(points) + 1, points < 0)

    @property
    def is_mark(self) -> tf.Tensor:
        return self.points >= TEXT_START

    def words(self) -> tf.RaggedTensor:
        """The code points of each, without the marks."""
        solid = self.split_at(previous(self.is_mark, True)).only(~self.is_mark)
        return tf.RaggedTensor.from_row_starts(solid.points, indices_of(solid.begins_word), validate=False)

    def take(self, places: tf.Tensor) -> Self:
        return type(self)(*(tf.gather(values, places) for values in self))

    def only(self, condition: tf.Tensor) -> Self:
        return self.take(indices_of(condition))

    def split_at(self, condition: tf.Tensor) -> Self:
        return self._replace(begins_word=self.begins_word | condition)

    def expand(self, counts: tf.Tensor) -> tuple[Self, tf.Tensor, tf.Tensor]:
        """So many copies of each character; with each copy's original, and its number among the copies."""
        originals, numbers = spread(counts)
        copies = self.take(originals)
        return copies._replace(begins_word=copies.begins_word & (numbers == 0)), originals, numbers

    def prefix(self, condition: tf.Tensor, point: int) -> Self:
        """With `point` in front of each character that meets the condition."""
        copies, originals, numbers = self.expand(1 + tf.cast(condition, tf.int32))
        return copies._replace(points=tf.where(tf.gather(condition, originals) & (numbers == 0), point, copies.points))
