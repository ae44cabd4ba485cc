"""Two ways to attend within long rows without holding all their scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

CHUNK = 256  # Queries.


class Queries(NamedTuple):
    vectors: tf.Tensor  # [rows, queries, heads, width]. The others are broadcast against [rows, queries].
    owners: tf.Tensor
    places: tf.Tensor
    dropout_keys: tf.Tensor | None


class Keys(NamedTuple):
    vectors: tf.Tensor  # [rows, keys, heads, width], as are the values. The others are broadcast against [rows, keys].
    values: tf.Tensor
    owners: tf.Tensor
    places: tf.Tensor
    positions: tf.Tensor


def in_tiles(queries: Queries, keys: Keys, window: int) -> tuple[Queries, Keys]:
    """Short rows, each of a few neighbouring queries with the keys within their reach."""
    rows, length = tf.shape(keys.vectors)[0], tf.shape(keys.vectors)[1]
    is_tiled = tf.cast(length > 3 * window, tf.int32)
    size, margin = is_tiled * max(window, 1) + (1 - is_tiled) * length, is_tiled * window
    count = (length + size - 1) // size
    places = tf.range(count)[:, None] * size + tf.range(size + 2 * margin) - margin
    inside = tf.clip_by_value(places, 0, length - 1)
    sources = tf.reshape(tf.range(rows)[:, None, None] * length + inside, [rows * count, -1])

    def tiled(x: tf.Tensor) -> tf.Tensor:
        return tf.gather(_merged(_for_all(x, rows, length)), sources)

    tiles = Keys(*map(tiled, keys))
    owners = tf.where(tf.tile(places == inside, [rows, 1]), tiles.owners, -1)
    # Distances are the same in every tile.
    few = _each(lambda x: _merged(_grouped(_for_all(x, rows, length), count, size)), queries)
    return few._replace(places=tf.range(size)[None]), tiles._replace(owners=owners, places=places[:1])


def in_chunks(
    attend: Callable[[Queries, Keys, tf.Tensor | None], tf.Tensor], queries: Queries, keys: Keys, bias: tf.Tensor | None
) -> tf.Tensor:
    """Attends with `CHUNK` queries of each row at a time. The backward pass computes their scores again."""
    length = tf.shape(queries.vectors)[1]
    count = (length + CHUNK - 1) // CHUNK
    size = (length + count - 1) // count

    def chunked(x: tf.Tensor) -> tf.Tensor:  # [count, rows or 1, size, ...]
        return _swapped(_grouped(_for_all(x, tf.shape(x)[0], length), count, size))

    chunks = _each(chunked, queries)

    def one(index: tf.Tensor, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, *bias: tf.Tensor) -> tf.Tensor:
        chunk = _each(lambda x: tf.gather(x, index), chunks._replace(vectors=None))._replace(vectors=query)
        return attend(chunk, keys._replace(vectors=key, values=value), *bias or [None])

    @tf.custom_gradient
    def attend_all(all_queries: tf.Tensor, *shared: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], Any]]:
        def forward(index: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
            return one(index, tf.gather(all_queries, index), *shared), []

        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            def gradients(index: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
                with tf.GradientTape() as tape:
                    tape.watch(inputs := [tf.gather(all_queries, index), *map(tf.identity, shared)])
                    attended = one(index, *inputs)
                own, *others = map(tf.convert_to_tensor, tape.gradient(attended, inputs, tf.gather(upstream, index)))
                return own, [tf.cast(gradient, tf.float32) for gradient in others]

            own, sums = _stack_and_sum(gradients, all_queries, [tf.zeros_like(x, tf.float32) for x in shared])
            return [own, *(tf.cast(total, x.dtype) for total, x in zip(sums, shared, strict=True))]

        return _stack_and_sum(forward, all_queries, [])[0], backward

    return _swapped(attend_all(chunks.vectors, keys.vectors, keys.values, *([] if bias is None else [bias])))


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
    """Its first two dimensions as one."""
    return tf.reshape(x, [-1, *(size or tf.shape(x)[axis] for axis, size in enumerate(x.shape[2:], 2))])


def _swapped(x: tf.Tensor) -> tf.Tensor:
    return tf.transpose(x, [1, 0, *range(2, x.shape.rank)])
