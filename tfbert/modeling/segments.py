"""Which tokens of a batch make a sequence. Only this module knows whether the batch is padded or packed."""

import copy
from collections.abc import Mapping
from typing import Self

import tensorflow as tf

_MASKED = -1e9  # Finite, so that a row of nothing but padding still gives finite numbers.


class Segments:
    """A padded batch: the encoder computes every place, and each example is one of attention's rows.

    Attributes:
        mask: [rows, queries or 1, length]: added to attention's scores, it keeps each sequence to itself.
        wanted: The tokens whose vectors a layer must give; None for all.
        keys: A dropout key for each of those; None outside training.
        key_positions: The position in its example of each of attention's keys; None if they count from 0.
    """

    wanted: tf.Tensor | None = None
    key_positions: tf.Tensor | None = None

    def __init__(self, inputs: Mapping[str, tf.Tensor], keys: tf.Tensor | None) -> None:
        real = tf.cast(inputs.get("attention_mask", tf.ones_like(inputs["input_ids"])), tf.float32)
        self.mask, self._length = _MASKED * (1 - real[:, None]), tf.shape(real)[1]
        self.keys = None if keys is None else tf.reshape(keys, [-1])

    def only(self, wanted: tf.Tensor) -> Self:
        """For a layer that gives only the vectors at these indices into [examples x length]."""
        narrowed = copy.copy(self)
        narrowed.wanted, narrowed.keys = wanted, None if self.keys is None else tf.gather(self.keys, wanted)
        return narrowed

    def by_position(self, table: tf.Tensor) -> tf.Tensor:
        """The rows of a table [positions, features] for the `computed` tokens, broadcast over examples if need be."""
        return table[: self._length]

    def _unchanged(self, values: tf.Tensor) -> tf.Tensor:
        return values

    # In a padded batch, all orders of the tokens are the same.
    computed = by_example = in_rows = queries_in_rows = queries_from_rows = _unchanged


class PackedSegments(Segments):
    """A batch with `packed_tokens` and `packed_rows`; see `tfbert.data.packed_layout`.

    Tokens have three orders: by example, in one run (which the encoder computes), and in attention's rows. An empty
    place holds a copy of some real token. No real token attends to it and nothing reads it, so it adds nothing to any
    gradient.
    """

    def __init__(self, inputs: Mapping[str, tf.Tensor], keys: tf.Tensor | None) -> None:
        tokens, rows, length = inputs["packed_tokens"], inputs["packed_rows"], tf.shape(inputs["input_ids"])[1]
        self._sources, self._in_run = tf.maximum(tokens, 0), _inverse(tokens, tf.size(inputs["input_ids"]))
        self._positions = self._sources % length
        self._row_tokens = self._row_queries = tf.reshape(tf.maximum(rows, 0), [-1])
        self._query_places = _inverse(tf.reshape(rows, [-1]), tf.size(tokens))
        examples = tf.where(rows < 0, -1, tf.gather(self._sources // length, tf.maximum(rows, 0)))
        self.mask = tf.where(examples[:, :, None] == examples[:, None, :], 0.0, _MASKED)
        self.key_positions = tf.gather(self._positions, tf.maximum(rows, 0))[:, None, None, :]
        self.keys = None if keys is None else self.computed(keys)

    def only(self, wanted: tf.Tensor) -> Self:
        narrowed = super().only(tf.gather(self._in_run, wanted))
        narrowed._query_places = tf.gather(self._query_places, narrowed.wanted)
        narrowed._row_queries = _inverse(narrowed._query_places, tf.size(self._row_tokens))
        return narrowed

    def by_position(self, table: tf.Tensor) -> tf.Tensor:
        return tf.gather(table, self._positions)

    def computed(self, values: tf.Tensor) -> tf.Tensor:
        """From [examples, length] to the run."""
        return tf.gather(tf.reshape(values, [-1]), self._sources)

    def by_example(self, values: tf.Tensor) -> tf.Tensor:
        return tf.gather(values, self._in_run)

    def in_rows(self, values: tf.Tensor) -> tf.Tensor:
        return tf.gather(values, self._row_tokens)

    def queries_in_rows(self, values: tf.Tensor) -> tf.Tensor:
        return tf.gather(values, self._row_queries)

    def queries_from_rows(self, values: tf.Tensor) -> tf.Tensor:
        return tf.gather(values, self._query_places)


def _inverse(indices: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """For each number below `size`, a place where `indices` holds it, or else 0."""
    return tf.maximum(tf.math.unsorted_segment_max(tf.range(tf.size(indices)), indices, size), 0)
