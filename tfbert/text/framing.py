"""From runs of token ids to the model's rows, in TensorFlow ops. Training, scoring and serving all frame here."""

from typing import NamedTuple, Self

import tensorflow as tf

from tfbert.text.template import Template


class Runs(NamedTuple):
    """Run i is `lengths[i]` of the `values`, from `starts[i]` on. Unlike a RaggedTensor's rows, runs may overlap."""

    values: tf.Tensor
    starts: tf.Tensor
    lengths: tf.Tensor

    @classmethod
    def of(cls, ragged: tf.RaggedTensor) -> Self:
        splits = tf.cast(ragged.row_splits, tf.int32)
        return cls(ragged.values, splits[:-1], splits[1:] - splits[:-1])

    def clipped(self, limit: tf.Tensor | int) -> Self:
        return self._replace(lengths=tf.minimum(self.lengths, limit))

    def part(self, runs: tf.Tensor, skipped: tf.Tensor, lengths: tf.Tensor) -> Self:
        """For each of `runs`, `lengths` values after the first `skipped`."""
        return self._replace(starts=tf.gather(self.starts, runs) + skipped, lengths=lengths)

    def ragged(self) -> tf.RaggedTensor:
        places = tf.ragged.range(self.starts, self.starts + self.lengths)
        return places.with_values(tf.gather(self.values, places.values))

    def in_rows(self, start: tf.Tensor | int, width: tf.Tensor) -> tf.Tensor:
        """[runs, width]: each run from its `start` on, among zeros."""
        offsets = tf.range(width) - tf.reshape(start, [-1, 1])
        inside = (offsets >= 0) & (offsets < self.lengths[:, None])
        return tf.gather(tf.pad(self.values, [[1, 0]]), tf.where(inside, self.starts[:, None] + offsets + 1, 0))


class Windows(NamedTuple):
    """Windows that cover runs. They overlap by at most half of their room, so they always advance."""

    run: tf.Tensor
    start: tf.Tensor
    length: tf.Tensor
    # Its share: the shares do not overlap, and each token is in that of the window where it has the most context.
    share_start: tf.Tensor
    share_end: tf.Tensor

    @classmethod
    def over(cls, lengths: tf.Tensor, room: tf.Tensor | int, overlap: int) -> Self:
        room = room + tf.zeros_like(lengths)
        overlaps = tf.minimum(overlap, room // 2)
        strides = room - overlaps
        counts = (tf.maximum(lengths - overlaps, 1) + strides - 1) // strides
        numbers = tf.ragged.range(counts, row_splits_dtype=tf.int32)
        run = tf.searchsorted(numbers.row_limits(), tf.range(tf.size(numbers.values)), side="right")
        total, room, shared, stride = (tf.gather(values, run) for values in (lengths, room, overlaps, strides))
        start = numbers.values * stride
        share_start = tf.where(start > 0, start + shared // 2, 0)
        share_end = tf.where(start + room < total, start + stride + shared // 2, total)
        return cls(run, start, tf.minimum(room, total - start), share_start, share_end)

    def of(self, runs: Runs) -> Runs:
        return runs.part(self.run, self.start, self.length)


def clip_pair(first: Runs, second: Runs, room: int) -> tuple[Runs, Runs]:
    """The longer text loses tokens first, as in transformers."""
    shorter = tf.minimum(tf.minimum(first.lengths, second.lengths), room // 2)
    of_first = tf.where(first.lengths > second.lengths, room - shorter, shorter)
    return first.clipped(of_first), second.clipped(room - of_first)


def frame(template: Template, first: Runs, second: Runs | None = None) -> dict[str, tf.Tensor]:
    """The model's inputs, padded to their longest."""
    text = first.lengths if second is None else first.lengths + second.lengths
    width = tf.maximum(tf.reduce_max(text), 0) + template.added(pair=second is not None)
    ids, second_lengths = first.in_rows(template.first_start, width), tf.constant(-1)
    if second is not None:
        ids += second.in_rows(template.second_start(first.lengths), width)
        second_lengths = second.lengths[:, None]
    return template.frame(ids, tf.range(width), first.lengths[:, None], second_lengths, tf.where)
