"""Operations on flat int32 tensors, from which the steps are made."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

VECTOR = tf.TensorShape([None])


def iota(like: tf.Tensor) -> tf.Tensor:
    return tf.range(tf.size(like))


def indices_of(condition: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.where(condition)[:, 0], tf.int32)


def placed(values: tf.Tensor, places: tf.Tensor, among: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(among, places[:, None], values)


def is_among(places: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """For each number below `size`, whether it is one of the `places`."""
    return tf.scatter_nd(places[:, None], tf.ones_like(places), [size]) > 0


def previous(values: tf.Tensor, first: int | bool) -> tf.Tensor:
    return tf.pad(values, [[1, 0]], constant_values=first)[:-1]


def following(values: tf.Tensor, last: tf.Tensor | int | bool) -> tf.Tensor:
    return tf.pad(values, [[0, 1]], constant_values=last)[1:]


def count_so_far(condition: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(tf.cast(condition, tf.int32))


def latest(condition: tf.Tensor) -> tf.Tensor:
    """For each place, the last one up to it where the condition holds. It must hold at the first."""
    return tf.gather(indices_of(condition), count_so_far(condition) - 1)


def row_ids(row_ends: tf.Tensor) -> tf.Tensor:
    """For rows that end at `row_ends`, the row of each element: a linear-time `tf.repeat`."""
    total = tf.reduce_sum(row_ends[-1:])
    return tf.cumsum(tf.scatter_nd(row_ends[:, None], tf.ones_like(row_ends), [total + 1]))[:-1]


def spread(counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For rows of so many elements, each element's row and its place in that row."""
    ends = tf.cumsum(counts)
    rows = row_ids(ends)
    return rows, iota(rows) - tf.gather(ends - counts, rows)


def reached(firsts: tf.Tensor, successors: tf.Tensor) -> tf.Tensor:
    """Whether each place is on a chain from one of the `firsts`. A chain ends where the successor is the size.

    Each round doubles the stride, so a chain of any length takes few.
    """
    size = tf.size(successors)

    def double(found: tf.Tensor, strides: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
        more = tf.gather(strides, found)
        more = tf.gather(more, indices_of(more < size))
        return tf.concat([found, more], 0), tf.gather(strides, strides), tf.size(more) > 0

    start = (firsts, tf.concat([successors, [size]], 0), tf.size(firsts) > 0)
    shapes = (VECTOR, VECTOR, tf.TensorShape([]))
    found, *_ = tf.while_loop(lambda *state: state[-1], double, start, shape_invariants=shapes)
    return is_among(found, size)


def pair_key(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.cast(first, tf.int64) * 2**32 + tf.cast(second, tf.int64)


class Table:
    """From whole numbers to whole numbers. It is constants, so there is nothing that a loader could leave empty."""

    def __init__(self, keys: Iterable[int], values: Iterable[int], missing: int = -1) -> None:
        all_keys = np.append(np.fromiter(keys, np.int64), np.iinfo(np.int64).max)
        order, self._missing = np.argsort(all_keys), missing
        self._keys = tf.constant(all_keys[order])
        self._values = tf.constant(np.append(np.fromiter(values, np.int32), missing)[order], tf.int32)

    @classmethod
    def of_pairs(cls, values: dict[tuple[int, int], int], missing: int = -1) -> "Table":
        """Its keys come from `pair_key`."""
        return cls((first * 2**32 + second for first, second in values), values.values(), missing)

    def __call__(self, keys: tf.Tensor) -> tf.Tensor:
        places = tf.searchsorted(self._keys, keys := tf.cast(keys, tf.int64))
        return tf.where(tf.gather(self._keys, places) == keys, tf.gather(self._values, places), self._missing)
