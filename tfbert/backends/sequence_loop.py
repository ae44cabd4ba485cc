"""Attention over a packed batch, one sequence at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import tensorflow as tf

from tfbert import resources
from tfbert.backends.programs import Tensors
from tfbert.backends.stage import Stage

# The widths to which `SequenceLoop` pads. They are under a fifth apart, so that about a tenth of a row is padding.
# Below the first, a call costs more than its arithmetic.
_WIDTHS = (64, 96, 128, *(eighths * 2**power for power in range(5, 18) for eighths in (5, 6, 7, 8)))
_FEW = 4  # Where a layer needs at most one query in so many, it computes only that many.


class Sequences(NamedTuple):
    """The sequences of a packed batch, as tables with a row for each, the longest first."""

    queries: tf.Tensor  # [sequences, places]: indices of tokens, or -1 in an empty place.
    keys: tf.Tensor
    widths: tf.Tensor  # [sequences, 2]: how many places are computed, of its queries and of its keys.

    @classmethod
    def of(cls, queries: tf.Tensor, keys: tf.Tensor) -> Self:
        """Sorts two tables of one shape. A row fills up from its start, and may be empty."""
        lengths = tf.math.count_nonzero(keys >= 0, 1, dtype=tf.int32)
        lengths, order = tf.math.top_k(lengths, tf.maximum(tf.math.count_nonzero(lengths, dtype=tf.int32), 1))
        queries = tf.gather(queries, order)
        keys = tf.gather(keys, order)
        key_widths = tf.minimum(tf.gather(_WIDTHS, tf.searchsorted(_WIDTHS, lengths)), tf.shape(keys)[1])
        has_few_queries = tf.math.count_nonzero(queries >= 0, 1, dtype=tf.int32) <= key_widths // _FEW
        query_widths = tf.where(has_few_queries, key_widths // _FEW, key_widths)
        return cls(queries, keys, tf.stack([query_widths, key_widths], 1))


class _LoopInputs(NamedTuple):
    sequences: Sequences
    vectors: Tensors  # The query, the key and the value.
    by_query: Tensors
    constants: Tensors

    def sequence(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, Tensors]:
        """For one sequence: the indices of its queries and of its keys, and the function's inputs."""
        query_width, key_width = tf.unstack(self.sequences.widths[index], 2)
        queries = self.sequences.queries[index, :query_width]
        keys = self.sequences.keys[index, :key_width]
        query, *own = (tf.gather(x, tf.maximum(queries, 0)) for x in (self.vectors[0], *self.by_query))
        key, value = (tf.gather(x, tf.maximum(keys, 0)) for x in self.vectors[1:])
        return queries, keys, [query, key, value, keys, *own, *self.constants]


class SequenceLoop:
    """Attention that costs what the real tokens cost: a stage that takes a packed batch one sequence at a time.

    Each sequence is padded to the next of a few widths, and each width is compiled once, for all layers and batches.
    The function takes a sequence's query, key and value, the indices of its keys, its part of each of the `by_query`
    tensors, and the `constants`. Constants that are floats get a gradient.
    """

    def __init__(self, function: Callable[..., tf.Tensor]) -> None:
        self._function = function
        self._forward = tf.function(self._attend, autograph=False)
        self._backward = tf.function(self._gradients, autograph=False)

    def __call__(self, sequences: Sequences, vectors: Tensors, by_query: Tensors, constants: Tensors) -> tf.Tensor:
        @tf.custom_gradient
        def run(*inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], Any]]:
            plain = [tf.stop_gradient(x) for x in inputs]  # As in `Stage`.
            batch = _LoopInputs(sequences, plain[:3], by_query, plain[3:])
            attended, kept = self._forward(batch)
            return attended, lambda upstream: self._backward(batch, kept, tf.convert_to_tensor(upstream))

        return run(*vectors, *constants)

    def _attend(self, batch: _LoopInputs) -> tuple[tf.Tensor, Tensors]:
        def attend(index: tf.Tensor) -> Tensors:
            queries, _, inputs = batch.sequence(index)
            self._stage = Stage("attention in a sequence", self._function, inputs)
            attended, kept = self._stage.forward(inputs)
            return [attended, queries, *kept]

        attended, queries, *kept = _for_each(batch.sequences, attend)
        # A TensorArray passes between functions as its flow.
        return _placed(attended, queries, batch.vectors[0]), [array.flow for array in kept]

    def _gradients(self, batch: _LoopInputs, kept: Tensors, upstream: tf.Tensor) -> list[tf.Tensor | None]:
        with_zeros = tf.pad(upstream, [[1, 0], [0, 0]])  # An empty place reads the row of zeros.

        def gradients(index: tf.Tensor) -> Tensors:
            queries, keys, inputs = batch.sequence(index)
            likes = self._stage.forward.structured_outputs[1]
            own = [_item(flow, index + 1, like) for flow, like in zip(kept, likes, strict=True)]
            found = self._stage.backward(inputs, own, [tf.gather(with_zeros, queries + 1)])
            return [queries, keys, *found[:3], *(x[None] for x in found[3:] if x is not None)]

        queries, keys, query, key, value, *terms = _for_each(batch.sequences, gradients)
        sums = (tf.reduce_sum(array.concat(), 0) for array in terms)
        return [
            _placed(query, queries, batch.vectors[0]),
            _placed(key, keys, batch.vectors[1]),
            _placed(value, keys, batch.vectors[2]),
            *(next(sums) if x.dtype.is_floating else None for x in batch.constants),
        ]


def _for_each(sequences: Sequences, function: Callable[[tf.Tensor], Tensors]) -> list[tf.TensorArray]:
    """An array for each of the function's results: a row of zeros, and then that result for each sequence."""
    count = tf.shape(sequences.widths)[0]
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int32))

    def begun(like: tf.Tensor) -> tf.TensorArray:
        array = tf.TensorArray(like.dtype, count + 1, infer_shape=False, element_shape=[None, *like.shape[1:]])
        return array.write(0, tf.zeros([1, *(size or 0 for size in like.shape[1:])], like.dtype))

    def step(index: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
        return index + 1, [array.write(index + 1, x) for array, x in zip(arrays, traced(index), strict=True)]

    start = (0, [begun(like) for like in traced.structured_outputs])
    # Sequences run side by side, which changes no bit.
    return tf.while_loop(lambda index, _: index < count, step, start, parallel_iterations=resources.visible_cores())[1]


def _item(flow: tf.Tensor, index: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    item = tf.raw_ops.TensorListGetItem(input_handle=flow, index=index, element_shape=-1, element_dtype=like.dtype)
    return tf.ensure_shape(item, like.shape)


def _placed(vectors: tf.TensorArray, named: tf.TensorArray, like: tf.Tensor) -> tf.Tensor:
    """Puts each vector at the index `named` for it. Those at -1 are left out, and a place that none names is zero."""
    indices = named.concat()
    places = tf.math.unsorted_segment_max(tf.range(tf.size(indices)), indices, tf.shape(like)[0])
    return tf.ensure_shape(tf.gather(vectors.concat(), tf.maximum(places, 0)), like.shape)
