"""Which tokens of a batch make a sequence. Only this module knows whether the batch is padded or packed."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Self

import tensorflow as tf

from tfbert.backends.plain import Backend, Packing
from tfbert.backends.sequence_loop import Sequences
from tfbert.tf_internals import in_xla

LONG = 512  # Past this length, attention never holds all of a row's scores at once.
WIDE = 160  # Past this length, a CPU attends sooner within each sequence than within packed rows.
_QUERY_STEP = 32  # The queries of a row are padded to a multiple of it, so that few shapes are compiled.


class Move(NamedTuple):
    """A move of the real tokens from one order to another, with its inverse. In both, -1 is an empty place."""

    sources: tf.Tensor
    destinations: tf.Tensor

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        if not (in_xla() and values.dtype.is_floating):
            return _at(values, self.sources)

        @tf.custom_gradient
        def move(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            # A lookup's own gradient is a scatter, which is slower than the inverse lookup.
            is_real = self.destinations[:, None] >= 0
            return _at(values, self.sources), lambda upstream: tf.where(is_real, _at(upstream, self.destinations), 0)

        return move(values)

    def reversed(self) -> "Move":
        return Move(self.destinations, self.sources)


class Rows(NamedTuple):
    """The rows within which attention works. All but the moves are broadcast against [rows, keys or queries]."""

    owners: tf.Tensor  # For each key a number for its sequence, or -1 for padding.
    key_positions: tf.Tensor  # Where each key stands in its sequence.
    query_owners: tf.Tensor
    query_places: tf.Tensor  # Where each query stands in its row.
    move: Move | None = None  # Puts the tokens in rows, unless they are so already.
    query_move: Move | None = None


class Segments:
    """A padded batch: the encoder computes every place, and each example is one of attention's rows.

    Args:
        inputs: The encoder's inputs.
        keys: [examples, length], for dropout; None outside training.
        backend: The encoder's back end, with which attention computes.
        longest: A bound on the length, which a graph does not know while it is traced.

    Attributes:
        ids: [examples, length], the tokens.
        wanted: The tokens whose vectors a layer must give; None for all.
        keys: A dropout key for each of those; None outside training.
        whole: These segments before `only` narrowed them.
    """

    rows: Rows
    wanted: tf.Tensor | None = None

    def __init__(self, inputs: Mapping[str, tf.Tensor], keys: tf.Tensor | None, backend: Backend, longest: int) -> None:
        self.backend = backend
        self.whole = self
        self.ids = tf.cast(inputs["input_ids"], tf.int32)
        self.is_long = (self.ids.shape[1] or longest) > LONG
        self._length = tf.shape(self.ids)[1]
        self._derived: dict[Hashable, Any] = {}
        self._arrange(inputs)
        self.keys = None if keys is None else tf.reshape(self.computed(keys), [-1])

    def _arrange(self, inputs: Mapping[str, tf.Tensor]) -> None:
        owners = tf.cast(inputs.get("attention_mask", tf.ones_like(self.ids)), tf.int32) - 1
        places = tf.range(self._length)[None]
        self.rows = Rows(owners, places, tf.zeros([1, 1], tf.int32), places)

    def only(self, wanted: tf.Tensor) -> Self:
        """The segments for a layer that gives only the vectors at these indices into [examples x length]."""
        narrowed = self._with_wanted(wanted)
        narrowed.rows = self.rows._replace(query_places=tf.reshape(wanted % self._length, [tf.shape(self.ids)[0], -1]))
        return narrowed

    def _with_wanted(self, wanted: tf.Tensor) -> Self:
        narrowed = copy.copy(self)
        narrowed.wanted = wanted
        narrowed.keys = None if self.keys is None else tf.gather(self.keys, wanted)
        return narrowed

    def wanted_of(self, values: tf.Tensor) -> tf.Tensor:
        """Of values for all computed tokens, those of the wanted ones."""
        return values if self.wanted is None else tf.gather(values, self.wanted)

    def by_position(self, table: tf.Tensor) -> tf.Tensor:
        """The rows of a table [positions, features] for the `computed` tokens, broadcast over examples if need be."""
        return table[: self._length]

    def positions(self) -> tf.Tensor:
        """Where each computed token stands in its sequence, as [tokens]."""
        return tf.reshape(self.computed(tf.zeros_like(self.ids) + tf.range(self._length)), [-1])

    def of_positions(self, function: Callable[..., Any], *constants: Hashable) -> Any:
        """`function(positions, *constants)`, computed once for all layers."""
        key = (function, *constants)
        if key not in self._derived:
            self._derived[key] = function(self.positions(), *constants)
        return self._derived[key]

    def computed(self, values: tf.Tensor) -> tf.Tensor:
        """Of values [examples, length], those of the tokens that the encoder computes."""
        return values

    def by_example(self, values: tf.Tensor) -> tf.Tensor:
        """Puts values for the computed tokens back in the order [examples x length]."""
        return values

    def with_repeats(self, values: tf.Tensor) -> tf.Tensor:
        """Attention's results for all the wanted tokens, where a token that is wanted twice has attended once."""
        return values


class PackedSegments(Segments):
    """A packed batch: the encoder computes only the real tokens, and one of attention's rows may hold several examples.

    Tokens have three orders: by example, in one run (which the encoder computes), and in attention's rows. An empty
    place holds a copy of some real token. No real token attends to it and nothing reads it, so it adds nothing to any
    gradient.
    """

    _query_of: tf.Tensor  # For each token, its place among the wanted, or -1.
    _sequences: Sequences | None = None

    def __init__(
        self, inputs: Mapping[str, tf.Tensor], keys: tf.Tensor | None, backend: Backend, longest: int, packing: Packing
    ) -> None:
        self._packing = packing
        self.has_wide_rows = (packing.rows.shape[1] or WIDE) > WIDE
        super().__init__(inputs, keys, backend, longest)

    def _arrange(self, inputs: Mapping[str, tf.Tensor]) -> None:
        tokens, rows = self._packing
        self._sources = tf.maximum(tokens, 0)
        self._in_run = _inverse(tokens, tf.size(self.ids))
        self._positions = self._sources % self._length
        owners = tf.where(rows < 0, -1, _at(self._sources // self._length, rows))
        in_rows = tf.reshape(rows, [-1])
        move = Move(in_rows, _inverse(in_rows, tf.size(tokens)))
        self.rows = Rows(owners, _at(self._positions, rows), owners, tf.range(tf.shape(rows)[1])[None], move, move)

    def only(self, wanted: tf.Tensor) -> Self:
        wanted = tf.maximum(_at(self._in_run, wanted), 0)
        narrowed = self._with_wanted(wanted)
        narrowed._sequences = None
        narrowed._query_of = _inverse(wanted, tf.size(self._sources))
        queries, places = narrowed._queries_among(self._packing.rows)
        if not in_xla():  # There no shape may depend on the data.
            most = tf.reduce_max(tf.math.count_nonzero(queries >= 0, 1, dtype=tf.int32))
            width = (most // _QUERY_STEP + 1) * _QUERY_STEP
            queries = queries[:, :width]
            places = places[:, :width]
        in_rows = tf.reshape(queries, [-1])
        owners = tf.gather(self.rows.owners, places, batch_dims=1)
        move = Move(in_rows, _inverse(in_rows, tf.size(wanted)))
        narrowed.rows = self.rows._replace(query_owners=owners, query_places=places, query_move=move)
        return narrowed

    def _queries_among(self, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For rows of tokens, the indices of their queries and then -1; and the places at which those stand."""
        queries = tf.where(tokens < 0, -1, _at(self._query_of, tokens))
        places = tf.math.top_k(tf.cast(queries >= 0, tf.int32), tf.shape(queries)[1]).indices  # A stable sort.
        return tf.gather(queries, places, batch_dims=1), places

    def sequences(self) -> Sequences:
        """The examples one by one, for attention that does without the rows. All layers share the result."""
        if self._sequences is None:
            keys = tf.reshape(self._in_run, tf.shape(self.ids))
            queries = keys if self.wanted is None else self._queries_among(keys)[0]
            self._sequences = Sequences.of(queries, keys)
        return self._sequences

    def by_position(self, table: tf.Tensor) -> tf.Tensor:
        return tf.gather(table, self._positions)

    def computed(self, values: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.reshape(values, [-1]), self._sources)

    def by_example(self, values: tf.Tensor) -> tf.Tensor:
        return _at(values, self._in_run)

    def with_repeats(self, values: tf.Tensor) -> tf.Tensor:
        return values if self.wanted is None else tf.gather(values, tf.gather(self._query_of, self.wanted))


def _at(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """The values at these indices. An empty place gets a copy of the first value."""
    return tf.gather(values, tf.maximum(indices, 0))


def _inverse(indices: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """For each number below `size`, a place where `indices` holds it, or else -1."""
    return tf.maximum(tf.math.unsorted_segment_max(tf.range(tf.size(indices)), indices, size), -1)
