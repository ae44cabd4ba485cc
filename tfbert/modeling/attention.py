"""Attention, for every family and every way to batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfbert.backends import Backend, Staged, for_cpu
from tfbert.modeling.dropout import dropout, fold, site_key
from tfbert.modeling.segments import Move, PackedSegments, Rows, Segments
from tfbert.tf_internals import in_xla, transposed_product

_MASKED = -1e9  # Finite, so that a row of nothing but padding still gives finite numbers.


CHUNK = 256  # The queries of a long row that attend at once.


class Queries(NamedTuple):
    """The queries of attention's rows, with the sequence that owns each and its place in the row."""

    vectors: tf.Tensor  # [rows, queries, heads, width]. The others are broadcast against [rows, queries].
    owners: tf.Tensor
    places: tf.Tensor
    dropout_keys: tf.Tensor | None


class Keys(NamedTuple):
    """The keys and values of attention's rows, with each one's owner, place in the row and position in its sequence."""

    vectors: tf.Tensor  # [rows, keys, heads, width], as are the values. The others are broadcast against [rows, keys].
    values: tf.Tensor
    owners: tf.Tensor
    places: tf.Tensor
    positions: tf.Tensor


class _Kind(NamedTuple):
    """How a layer attends. Layers that agree in this can share one graph."""

    heads: int
    rate: float
    window: int | None
    is_long: bool
    is_tiled: bool


def attend(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    segments: Segments,
    heads: int,
    rate: float = 0,
    site: str = "",
    window: int | None = None,
    bias: tf.Tensor | None = None,
) -> tf.Tensor:
    """Each query attends to the tokens of its own sequence. Returns [queries, hidden].

    Args:
        query: [queries, hidden], of all tokens or of `segments.wanted`.
        key, value: [tokens, hidden].
        segments: Says which tokens make a sequence.
        heads: Into how many parts `hidden` is split.
        rate, site: For the dropout of the weights.
        window: How far a query sees each way. If all tokens are wanted, the cost grows only as the length does.
        bias: [2 * reach + 1, heads]: added to the scores of keys from `reach` or more before a query to as far after.
    """
    backend = segments.backend
    is_tiled = segments.is_long and window is not None and segments.wanted is None
    kind = _Kind(heads, 0 if segments.keys is None else rate, window, segments.is_long, is_tiled)
    in_rows = functools.partial(_in_rows, backend, kind)
    if isinstance(backend, Staged) and isinstance(segments, PackedSegments) and segments.has_wide_rows:
        attended = _one_by_one(backend, kind, [query, key, value], segments, site_key(site), bias)
    else:
        inputs = query, key, value, segments.rows, segments.keys, site_key(site), bias
        attended = backend.stage("attention", in_rows, [], *inputs, kind=kind)
    return segments.with_repeats(attended)


def _one_by_one(
    backend: Staged,
    kind: _Kind,
    vectors: list[tf.Tensor],
    segments: PackedSegments,
    site: tf.Tensor,
    bias: tf.Tensor | None,
) -> tf.Tensor:
    """Attends within each sequence by itself, which on a CPU is faster than within wide packed rows."""

    def in_sequence(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, tokens: tf.Tensor, *others: tf.Tensor) -> Any:
        positions, dropout_keys, *constants = others
        owners = tf.minimum(tokens, 0)[None]
        places = tf.range(tf.size(tokens))[None]
        row = Rows(owners, places, tf.zeros([1, 1], tf.int32), positions[None])
        return _in_rows(backend, kind, query, key, value, row, dropout_keys, *constants)

    positions = segments.wanted_of(segments.positions())
    by_query = [positions, segments.keys if kind.rate else positions]
    constants = [site] if bias is None else [site, tf.convert_to_tensor(bias)]
    loop = backend.sequence_loop(in_sequence, kind=(kind, vectors[0].shape[1], vectors[0].dtype, len(constants)))
    return loop(segments.sequences(), vectors, by_query, constants)


def _in_rows(
    backend: Backend,
    kind: _Kind,
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    rows: Rows,
    dropout_keys: tf.Tensor | None,
    site: tf.Tensor,
    bias: tf.Tensor | None = None,
) -> tf.Tensor:
    """Attends within rows. Long ones go in tiles or chunks, so that their scores are never all held at once."""
    count = tf.shape(rows.owners)[0]
    heads = kind.heads
    width = query.shape[-1] // heads

    def as_rows(x: tf.Tensor, move: Move | None, *shape: int) -> tf.Tensor:
        return tf.reshape(move(x) if move else x, [count, -1, *shape])

    def among(queries: Queries, keys: Keys, bias: tf.Tensor | None, matmul: Any = tf.matmul) -> tf.Tensor:
        def average(weights: tf.Tensor) -> tf.Tensor:  # [rows, heads, queries, keys]
            if queries.dropout_keys is not None:
                for_heads = fold(queries.dropout_keys[:, None], tf.range(heads)[:, None])
                weights = dropout(weights, for_heads, site, kind.rate, keys.positions[:, None, None])
            return matmul(tf.cast(weights, keys.values.dtype), _by_head(keys.values), transpose_b=False)

        scores = matmul(_by_head(queries.vectors), _by_head(keys.vectors), transpose_b=True)
        scores = tf.cast(scores, tf.float32) + _offsets(queries, keys, kind.window, bias)
        return _by_head(backend.softmax_average(scores, average))

    scaled = as_rows(query, rows.query_move, heads, width) * width**-0.5
    dropout_keys = as_rows(dropout_keys, rows.query_move) if kind.rate else None
    queries = Queries(scaled, rows.query_owners, rows.query_places, dropout_keys)
    places = tf.range(tf.shape(rows.owners)[1])[None]
    key = as_rows(key, rows.move, heads, width)
    value = as_rows(value, rows.move, heads, width)
    keys = Keys(key, value, rows.owners, places, rows.key_positions)
    if not kind.is_long:
        attended = among(queries, keys, bias)
    elif kind.is_tiled and kind.window is not None:
        attended = among(*_in_tiles(queries, keys, kind.window), bias)
    else:
        attended = _in_chunks(functools.partial(among, matmul=_matmul_in_loop), queries, keys, bias)
    if kind.is_long:  # Tiles and chunks both add queries at the end of a row.
        attended = tf.reshape(attended, [count, -1, heads * width])[:, : tf.shape(scaled)[1]]
    attended = tf.reshape(attended, [-1, heads * width])
    return rows.query_move.reversed()(attended) if rows.query_move else attended


def _by_head(x: tf.Tensor) -> tf.Tensor:
    """Swaps between [rows, tokens, heads, width] and [rows, heads, tokens, width]."""
    return tf.transpose(x, [0, 2, 1, 3])


def _offsets(queries: Queries, keys: Keys, window: int | None, bias: tf.Tensor | None) -> tf.Tensor:
    """What is added to the scores, broadcast against [rows, heads, queries, keys]."""
    visible = queries.owners[:, :, None] == keys.owners[:, None]
    if window is not None or bias is not None:
        distances = keys.places[:, None] - queries.places[:, :, None]
    if window is not None:
        visible &= tf.abs(distances) <= window
    offsets = tf.where(visible, 0.0, _MASKED)[:, None]
    if bias is None:
        return offsets
    reach = bias.shape[0] // 2
    return offsets + tf.transpose(tf.gather(bias, tf.clip_by_value(distances, -reach, reach) + reach), [0, 3, 1, 2])


def _in_tiles(queries: Queries, keys: Keys, window: int) -> tuple[Queries, Keys]:
    """Cuts rows into short ones, each of a few neighbouring queries with the keys within their reach."""
    rows = tf.shape(keys.vectors)[0]
    length = tf.shape(keys.vectors)[1]
    is_tiled = tf.cast(length > 3 * window, tf.int32)  # Or else a row is one tile.
    size = is_tiled * max(window, 1) + (1 - is_tiled) * length
    margin = is_tiled * window
    count = (length + size - 1) // size
    places = tf.range(count)[:, None] * size + tf.range(size + 2 * margin) - margin
    inside = tf.clip_by_value(places, 0, length - 1)
    sources = tf.reshape(tf.range(rows)[:, None, None] * length + inside, [rows * count, -1])

    def tiled(x: tf.Tensor) -> tf.Tensor:
        return tf.gather(_merged(_for_all(x, rows, length)), sources)

    tiles = Keys(*(tiled(x) for x in keys))
    owners = tf.where(tf.tile(places == inside, [rows, 1]), tiles.owners, -1)
    # Distances are the same in every tile.
    few = _each(lambda x: _merged(_grouped(_for_all(x, rows, length), count, size)), queries)
    return few._replace(places=tf.range(size)[None]), tiles._replace(owners=owners, places=places[:1])


def _in_chunks(
    attend: Callable[[Queries, Keys, tf.Tensor | None], tf.Tensor], queries: Queries, keys: Keys, bias: tf.Tensor | None
) -> tf.Tensor:
    """Attends with `CHUNK` queries of each row at a time. The backward pass computes their scores again."""
    length = tf.shape(queries.vectors)[1]
    count = (length + CHUNK - 1) // CHUNK
    size = (length + count - 1) // count

    def chunked(x: tf.Tensor) -> tf.Tensor:  # [count, rows or 1, size, ...]
        return _swapped(_grouped(_for_all(x, tf.shape(x)[0], length), count, size))

    chunks = _each(chunked, queries)

    def one(
        index: tf.Tensor, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, bias: tf.Tensor | None = None
    ) -> tf.Tensor:
        chunk = _each(lambda x: tf.gather(x, index), chunks._replace(vectors=None))
        return attend(chunk._replace(vectors=query), keys._replace(vectors=key, values=value), bias)

    @tf.custom_gradient
    def attend_all(all_queries: tf.Tensor, *shared: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], Any]]:
        def forward(index: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
            return one(index, tf.gather(all_queries, index), *shared), []

        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            def gradients(index: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
                inputs = [tf.gather(all_queries, index), *(tf.identity(x) for x in shared)]
                with tf.GradientTape() as tape:
                    tape.watch(inputs)
                    attended = one(index, *inputs)
                own, *others = map(tf.convert_to_tensor, tape.gradient(attended, inputs, tf.gather(upstream, index)))
                return own, [tf.cast(gradient, tf.float32) for gradient in others]

            own, sums = _stack_and_sum(gradients, all_queries, [tf.zeros_like(x, tf.float32) for x in shared])
            return [own, *(tf.cast(total, x.dtype) for total, x in zip(sums, shared, strict=True))]

        return _stack_and_sum(forward, all_queries, [])[0], backward

    shared = [x for x in (keys.vectors, keys.values, bias) if x is not None]
    return _swapped(attend_all(chunks.vectors, *shared))


def _matmul_in_loop(x: tf.Tensor, y: tf.Tensor, transpose_b: bool) -> tf.Tensor:
    """One of attention's two products inside a loop, where a stage cannot give its gradient a faster form."""
    if not (in_xla() and for_cpu()):
        return tf.matmul(x, y, transpose_b=transpose_b)

    @tf.custom_gradient
    def multiply(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            for_y = transposed_product(upstream, x) if transpose_b else transposed_product(x, upstream)
            return [tf.matmul(upstream, y, transpose_b=not transpose_b), for_y]

        return tf.matmul(x, y, transpose_b=transpose_b), backward

    return multiply(x, y)


def _stack_and_sum(
    step: Callable[[tf.Tensor], tuple[tf.Tensor, list[tf.Tensor]]], like: tf.Tensor, sums: list[tf.Tensor]
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Runs the step for each chunk in turn. Its first results make a tensor `like` that one, and the rest add up."""

    def next_chunk(index: tf.Tensor, stacked: tf.TensorArray, sums: list[tf.Tensor]) -> tuple[Any, ...]:
        own, terms = step(index)
        added = [tf.ensure_shape(total + term, total.shape) for total, term in zip(sums, terms, strict=True)]
        return index + 1, stacked.write(index, own), added

    count = tf.shape(like)[0]
    start = (0, tf.TensorArray(like.dtype, count), sums)
    _, stacked, sums = tf.while_loop(lambda index, *_: index < count, next_chunk, start, parallel_iterations=1)
    return tf.ensure_shape(stacked.stack(), like.shape), sums


def _each(function: Callable[[tf.Tensor], tf.Tensor], queries: Queries) -> Queries:
    return Queries(*(None if x is None else function(x) for x in queries))


def _for_all(x: tf.Tensor, rows: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(x, [rows, length]) if x.shape.rank == 2 else x


def _grouped(x: tf.Tensor, count: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """From [rows, length, ...] to [rows, count, size, ...]. The last of a row fills the gap."""
    return tf.gather(x, tf.minimum(tf.reshape(tf.range(count * size), [count, size]), tf.shape(x)[1] - 1), axis=1)


def _merged(x: tf.Tensor) -> tf.Tensor:
    """Joins the first two dimensions."""
    return tf.reshape(x, [-1, *(size or tf.shape(x)[axis] for axis, size in enumerate(x.shape[2:], 2))])


def _swapped(x: tf.Tensor) -> tf.Tensor:
    """Swaps the first two dimensions."""
    return tf.transpose(x, [1, 0, *range(2, x.shape.rank)])
