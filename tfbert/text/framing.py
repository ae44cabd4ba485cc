"""Framing puts special tokens around token ids, to make the model's rows. Training and serving both frame here."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from tfbert.text.steps.flat import gather_each


class Template(NamedTuple):
    """Where a tokenizer's special tokens stand around a text or a pair.

    A text is `before`, its ids, `after`. A pair has `between` and the second text's ids in front of `after`. A head
    reads a whole sequence at its first token, so `before` is not empty. Lengths may be numbers, arrays or tensors.
    """

    before: tuple[int, ...]
    between: tuple[int, ...]
    after: tuple[int, ...]
    pad: int
    second_type: int = 1  # The token type of a second text. 0 for a model without types.

    def added(self, pair: Any = False) -> Any:
        """The number of special tokens."""
        return len(self.before) + pair * len(self.between) + len(self.after)

    def room(self, max_length: int, pair: Any = False) -> Any:
        """The number of tokens that are left for text."""
        return max_length - self.added(pair)

    @property
    def first_start(self) -> int:
        return len(self.before)

    def second_start(self, first: Any) -> Any:
        """Where a second text starts, after a first one of so many tokens."""
        return self.first_start + first + len(self.between)

    def frame(self, ids: Any, place: Any, first: Any, second: Any, where: Callable[..., Any] = np.where) -> Any:
        """The model's inputs, each [rows, length]. `where` is NumPy's or TensorFlow's.

        Args:
            ids: [rows, length], with the texts' ids from `first_start` and `second_start` on.
            place: [length], counting from 0.
            first, second: [rows, 1]: the texts' lengths; -1 where there is no second text.
        """
        first_end = self.first_start + first
        end = where(second < 0, first_end, self.second_start(first) + second)
        for start, specials in ((0, self.before), (first_end, self.between), (end, self.after)):
            for offset, special in enumerate(specials):
                ids = where(place == start + offset, special, ids)
        real = place < end + len(self.after)
        in_second = real & (second >= 0) & (place >= self.second_start(first))
        return {
            "input_ids": where(real, ids, self.pad),
            "attention_mask": where(real, 1, 0),
            "token_type_ids": where(in_second, self.second_type, 0),
        }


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
        """A part of each of the numbered `runs`: `lengths` values, after the first `skipped`."""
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

    run: tf.Tensor  # The number of the run that each lies in.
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
        total, room, shared, stride = gather_each(run, lengths, room, overlaps, strides)
        start = numbers.values * stride
        share_start = tf.where(start > 0, start + shared // 2, 0)
        share_end = tf.where(start + room < total, start + stride + shared // 2, total)
        return cls(run, start, tf.minimum(room, total - start), share_start, share_end)

    def of(self, runs: Runs) -> Runs:
        return runs.part(self.run, self.start, self.length)


def clip_pair(first: Runs, second: Runs, room: int) -> tuple[Runs, Runs]:
    """Shortens pairs to `room` tokens in all. The longer text loses tokens first, as in transformers."""
    shorter = tf.minimum(tf.minimum(first.lengths, second.lengths), room // 2)
    of_first = tf.where(first.lengths > second.lengths, room - shorter, shorter)
    return first.clipped(of_first), second.clipped(room - of_first)


def frame(template: Template, first: Runs, second: Runs | None = None) -> dict[str, tf.Tensor]:
    """The model's inputs, padded to their longest."""
    text = first.lengths if second is None else first.lengths + second.lengths
    width = tf.maximum(tf.reduce_max(text), 0) + template.added(pair=second is not None)
    ids = first.in_rows(template.first_start, width)
    second_lengths = tf.constant(-1)
    if second is not None:
        ids += second.in_rows(template.second_start(first.lengths), width)
        second_lengths = second.lengths[:, None]
    return template.frame(ids, tf.range(width), first.lengths[:, None], second_lengths, tf.where)
