"""Moves tokens between the three orders of a packed batch: by example, in one run, and in attention's rows."""

from collections.abc import Mapping

import tensorflow as tf


class Packing:
    """Takes a batch with `packed_tokens` and `packed_rows`; see `tfbert.data.packed_layout`.

    An empty place holds a copy of some real token. No real token attends to it and nothing reads it, so it adds
    nothing to any gradient.

    Attributes:
        sources: For each token of the run, its index in [examples x length].
        positions: For each token of the run, its position in its example.
        in_rows: [rows x length]: for each place in attention's rows, its token of the run.
        padding: [rows, length, length]: added to attention's scores, it keeps each sequence to itself.
        key_positions: [rows, 1, 1, length]: `positions`, in the order of attention's keys.
    """

    def __init__(self, inputs: Mapping[str, tf.Tensor]) -> None:
        self._tokens, rows = inputs["packed_tokens"], inputs["packed_rows"]
        self._padded_size, length = tf.size(inputs["input_ids"]), tf.shape(inputs["input_ids"])[1]
        self.sources = tf.maximum(self._tokens, 0)
        self.positions = self.sources % length
        self.in_rows = tf.reshape(tf.maximum(rows, 0), [-1])
        self._places = _inverse(tf.reshape(rows, [-1]), tf.size(self._tokens))
        examples = tf.where(rows < 0, -1, tf.gather(self.sources // length, tf.maximum(rows, 0)))
        self.padding = tf.where(examples[:, :, None] == examples[:, None, :], 0.0, -1e9)
        self.key_positions = tf.gather(self.positions, tf.maximum(rows, 0))[:, None, None, :]

    def run_of(self, values: tf.Tensor) -> tf.Tensor:
        """From [examples, length] to [tokens]."""
        return tf.gather(tf.reshape(values, [-1]), self.sources)

    def find(self, indices: tf.Tensor) -> tf.Tensor:
        """From indices into [examples x length] to indices into the run."""
        return tf.gather(_inverse(self._tokens, self._padded_size), indices)

    def queries(self, wanted: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        """For queries of all tokens or of the `wanted` ones: the query at each place, and the place of each query."""
        if wanted is None:
            return self.in_rows, self._places
        places = tf.gather(self._places, wanted)
        return _inverse(places, tf.size(self.in_rows)), places


def _inverse(indices: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """For each number below `size`, a place where `indices` holds it, or else 0."""
    return tf.maximum(tf.math.unsorted_segment_max(tf.range(tf.size(indices)), indices, size), 0)
