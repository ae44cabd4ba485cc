"""Which tokens of a batch make a sequence. Only this module knows whether the batch is padded or packed."""

import copy
from collections.abc import Mapping
from typing import Self

import tensorflow as tf

LONG = 512  # Past this length, attention never holds all of a row's scores at once.


class Segments:
    """A padded batch: the encoder computes every place, and each example is one of attention's rows.

    Args:
        inputs: The encoder's.
        keys: [examples, length], for dropout; None outside training.
        longest: A bound on the length, which a graph does not know while it is traced.

    Attributes:
        ids: [examples, length], the tokens.
        owners: [rows, length]: for each of attention's keys, a number for its sequence, or -1 for padding.
        key_positions: [rows or 1, length]: where each key stands in its sequence.
        query_owners, query_places: [rows or 1, queries or 1]: each query's sequence, and its place in its row.
        wanted: The tokens whose vectors a layer must give; None for all.
        keys: A dropout key for each of those; None outside training.
        whole: These segments before `only` narrowed them.
    """

    wanted: tf.Tensor | None = None

    def __init__(self, inputs: Mapping[str, tf.Tensor], keys: tf.Tensor | None, longest: int = LONG) -> None:
        self.ids, self.whole = tf.cast(inputs["input_ids"], tf.int32), self
        self.is_long, self._length = (self.ids.shape[1] or longest) > LONG, tf.shape(self.ids)[1]
        self.query_places = tf.range(self._length)[None]
        self._arrange(inputs)
        self.keys = None if keys is None else tf.reshape(self.computed(keys), [-1])

    def _arrange(self, inputs: Mapping[str, tf.Tensor]) -> None:
        self.owners = tf.cast(inputs.get("attention_mask", tf.ones_like(self.ids)), tf.int32) - 1
        self.query_owners, self.key_positions = tf.zeros([1, 1], tf.int32), self.query_places

    def only(self, wanted: tf.Tensor) -> Self:
        """For a layer that gives only the vectors at these indices into [examples x length]."""
        narrowed = self._with_wanted(wanted)
        narrowed.query_places = tf.reshape(wanted % self._length, [tf.shape(self.ids)[0], -1])
        return narrowed

    def _with_wanted(self, wanted: tf.Tensor) -> Self:
        narrowed = copy.copy(self)
        narrowed.wanted, narrowed.keys = wanted, None if self.keys is None else tf.gather(self.keys, wanted)
        return narrowed

    def wanted_of(self, values: tf.Tensor) -> tf.Tensor:
        return values if self.wanted is None else tf.gather(values, self.wanted)

    def by_position(self, table: tf.Tensor) -> tf.Tensor:
        """The rows of a table [positions, features] for the `computed` tokens, broadcast over examples if need be."""
        return table[: self._length]

    def positions(self) -> tf.Tensor:
        """[tokens]: where each stands in its sequence."""
        return tf.reshape(self.computed(tf.zeros_like(self.ids) + tf.range(self._length)), [-1])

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

    def _arrange(self, inputs: Mapping[str, tf.Tensor]) -> None:
        tokens, rows = inputs["packed_tokens"], inputs["packed_rows"]
        self._sources, self._in_run = tf.maximum(tokens, 0), _inverse(tokens, tf.size(self.ids))
        self._positions = self._sources % self._length
        self._row_tokens = self._row_queries = tf.reshape(tf.maximum(rows, 0), [-1])
        self._query_sources = _inverse(tf.reshape(rows, [-1]), tf.size(tokens))
        examples = tf.gather(self._sources // self._length, tf.maximum(rows, 0))
        self.owners = self.query_owners = tf.where(rows < 0, -1, examples)
        self.key_positions = tf.gather(self._positions, tf.maximum(rows, 0))
        self.query_places = tf.range(tf.shape(rows)[1])[None]

    def only(self, wanted: tf.Tensor) -> Self:
        narrowed = self._with_wanted(tf.gather(self._in_run, wanted))
        narrowed._query_sources = tf.gather(self._query_sources, narrowed.wanted)
        narrowed._row_queries = _inverse(narrowed._query_sources, tf.size(self._row_tokens))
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
        return tf.gather(values, self._query_sources)


def _inverse(indices: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """For each number below `size`, a place where `indices` holds it, or else 0."""
    return tf.maximum(tf.math.unsorted_segment_max(tf.range(tf.size(indices)), indices, size), 0)
