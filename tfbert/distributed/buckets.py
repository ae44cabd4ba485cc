"""The pieces in which a gradient travels, so that some are on their way while the backward pass makes the others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

Allreduce = Callable[[tf.Tensor, str], tf.Tensor]  # Sums a tensor over the ranks, under a name.

_SHARE = 1 / 24  # Of all values, in a bucket. The last one hides behind nothing, but each has a latency to pay.
_SMALLEST = 2**19  # Values.
_ROW_COUNTS = 64  # Rows travel in so few shapes, since back ends keep a record of each.


class TableGradient(NamedTuple):
    """The gradient of an embedding table: `dense`, plus each of the `rows` at its id.

    The rows are the last thing that a backward pass makes. The dense part, which is far larger, need not wait for them.
    """

    dense: tf.Tensor
    ids: tf.Tensor  # [tokens]
    rows: tf.Tensor  # [tokens, width]

    def whole(self) -> tf.Tensor:
        return tf.tensor_scatter_nd_add(self.dense, self.ids[:, None], self.rows)


def fill_buckets(parts: Sequence[tf.Tensor | TableGradient]) -> list[list[int]]:
    """The indices in each bucket, by shapes alone, and so alike on every rank.

    The first part leads. The tables follow, and then the rest from last to first, as a backward pass makes them.
    """
    sizes = [dense_part(part).shape.num_elements() for part in parts]
    capacity = max(sum(sizes) * _SHARE, _SMALLEST)
    rest = sorted(range(1, len(parts)), key=lambda index: (isinstance(parts[index], TableGradient), index))
    buckets = [[0]]
    for index in reversed(rest):
        if sum(sizes[member] for member in buckets[-1]) + sizes[index] > capacity:
            buckets.append([])
        buckets[-1].append(index)
    return buckets


def dense_part(part: tf.Tensor | TableGradient) -> tf.Tensor:
    return part.dense if isinstance(part, TableGradient) else part


def ids_in_use(table: TableGradient, allreduce: Allreduce) -> tf.Tensor:
    """The ids for which any rank has a row, in ascending order."""
    uses = tf.math.unsorted_segment_sum(tf.ones_like(table.ids), table.ids, table.dense.shape[0])
    return tf.cast(tf.where(allreduce(uses, "uses") > 0)[:, 0], table.ids.dtype)


def sum_rows(table: TableGradient, ids: tf.Tensor, allreduce: Allreduce) -> tf.Tensor:
    """For each of the `ids_in_use`, the sum of all ranks' rows."""
    unit = -(-table.dense.shape[0] // _ROW_COUNTS)
    count = -(-tf.size(ids) // unit) * unit
    own = tf.math.unsorted_segment_sum(table.rows, tf.searchsorted(ids, table.ids), count)
    total = allreduce(tf.reshape(own, [-1]), "rows")
    return tf.reshape(total, [count, table.dense.shape[1]])[: tf.size(ids)]
