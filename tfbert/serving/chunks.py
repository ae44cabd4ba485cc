"""Takes any number of rows through a model in bounded memory, inside a graph."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

Tensors = Mapping[str, tf.Tensor]
CHUNK_POSITIONS = 2**13  # The tokens and padding that go through the model at once.


def in_chunks(function: Callable[[Tensors], Any], rows: Tensors, size: int | None = None) -> Any:
    """Applies `function` to the rows, longest first, in chunks that are each padded to their own longest row.

    Args:
        function: Takes some rows, and gives a tensor or a dict of them, with a row for each. A dimension whose size
            is not fixed must be the rows' length.
        rows: Tensors of shape [rows, length], among them `attention_mask`, or of shape [rows].
        size: The rows of a chunk; by default, as many as make `CHUNK_POSITIONS`.
    """
    specs = {name: tf.TensorSpec([None] * values.shape.rank, values.dtype) for name, values in rows.items()}
    traced = tf.function(lambda chunk: function(chunk), autograph=False).get_concrete_function(specs)
    lengths = tf.reduce_sum(rows["attention_mask"], 1)
    width = tf.shape(rows["attention_mask"])[1]
    count = tf.size(lengths)
    order = tf.math.top_k(lengths, count).indices

    def next_chunk(done: tf.Tensor, results: Any) -> tuple[tf.Tensor, Any]:
        longest = lengths[order[done]]
        chosen = order[done : done + (size or tf.maximum(CHUNK_POSITIONS // longest, 1))]
        chunk = {name: tf.gather(values, chosen) for name, values in rows.items()}
        chunk = {name: values[:, :longest] if values.shape.rank == 2 else values for name, values in chunk.items()}

        def filled(so_far: tf.Tensor, found: tf.Tensor) -> tf.Tensor:
            missing = tf.pad(tf.shape(so_far)[1:] - tf.shape(found)[1:], [[1, 0]])
            padded = tf.pad(found, tf.stack([0 * missing, missing], 1))
            return tf.ensure_shape(tf.tensor_scatter_nd_update(so_far, chosen[:, None], padded), so_far.shape)

        return done + tf.size(chosen), tf.nest.map_structure(filled, results, traced(chunk))

    def zeros(like: tf.Tensor) -> tf.Tensor:
        shape = [count, *(width if fixed is None else fixed for fixed in like.shape[1:])]
        return tf.ensure_shape(tf.zeros(shape, like.dtype), [None, *like.shape[1:]])

    start = (0, tf.nest.map_structure(zeros, traced.structured_outputs))
    return tf.while_loop(lambda done, _: done < count, next_chunk, start, parallel_iterations=1)[1]
