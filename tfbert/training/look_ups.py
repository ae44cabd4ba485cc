"""Takes a gradient in which the looked-up rows of each embedding table stay apart from the table's dense part."""

import collections
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from tfbert.distributed.buckets import TableGradient


class LookUps:
    """The look-ups of one forward pass in any of the `weights`. A back end tells it of them by `note`."""

    def __init__(self, weights: Sequence[keras.Variable]) -> None:
        self._weights = weights
        self._graph = tf.compat.v1.get_default_graph()
        # The ids and their rows' gradient, by a table's identity. None for any tape but ours, such as a model's own.
        self._found: dict[int, list[tuple[tf.Tensor, tf.Tensor]]] | None = None

    def note(self, table: keras.Variable, ids: tf.Tensor, vectors: tf.Tensor) -> tf.Tensor:
        """The same vectors, whose gradient comes here rather than to the table."""
        is_nested = tf.compat.v1.get_default_graph() is not self._graph  # A branch's tensors cannot leave it.
        if is_nested or not any(table is weight for weight in self._weights):
            return vectors

        @tf.custom_gradient
        def diverted(vectors: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor | None]]:
            def backward(upstream: tf.Tensor) -> tf.Tensor | None:
                if self._found is None:
                    return upstream
                rows = tf.reshape(tf.convert_to_tensor(upstream), [-1, table.shape[1]])
                self._found[id(table)].append((tf.reshape(ids, [-1]), rows))
                return None

            return tf.identity(vectors), backward

        return diverted(vectors)

    def gradients(self, take: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor | TableGradient]:
        """What `take` gives for the weights, with the rows that were kept from it."""
        self._found = collections.defaultdict(list)
        parts: list[tf.Tensor | TableGradient] = []
        for weight, dense in zip(self._weights, take(), strict=True):
            if id(weight) in self._found:
                ids, rows = zip(*self._found[id(weight)], strict=True)
                parts.append(TableGradient(dense, tf.concat(ids, 0), tf.concat(rows, 0)))
            else:
                parts.append(dense)
        return parts
