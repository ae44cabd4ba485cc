"""Finds the strings of a vocabulary at every place of a stream."""

import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfbert.text.steps.flat import VECTOR, Table, indices_of, iota, pair_key


class Trie:
    """Strings are known by their numbers; of two equal ones the later counts.

    Args:
        strings: None is empty.
        roots: For each string, 0 or 1. A search from one root finds only that root's strings.
    """

    def __init__(self, strings: Sequence[str], roots: Sequence[int] | None = None) -> None:
        lengths = np.array([*map(len, strings)], np.int64)
        points = np.frombuffer("".join(strings).encode("utf-32-le"), np.uint32)
        starts, nodes = np.cumsum(lengths) - lengths, np.array(roots or [0] * len(strings), np.int64)
        edges, count = [], 2
        for depth in range(lengths.max(initial=0)):
            alive = np.flatnonzero(lengths > depth)
            level, children = np.unique(nodes[alive] * 2**32 + points[starts[alive] + depth], return_inverse=True)
            nodes[alive], count = count + children, count + len(level)
            edges.append(level)
        self._child = Table(itertools.chain.from_iterable(edges), range(2, count))
        numbers = np.full(count, -1, np.int32)
        numbers[nodes] = np.arange(len(strings))
        self._numbers = tf.constant(numbers)

    def all_matches(
        self, points: tf.Tensor, limits: tf.Tensor | None = None, roots: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Starts, ends and numbers, shortest first. A match that starts at place i ends by `limits[i]`."""
        limits = 0 * points + tf.size(points) if limits is None else limits

        def descend(starts: tf.Tensor, ends: tf.Tensor, nodes: tf.Tensor, *found: tf.Tensor) -> tuple[tf.Tensor, ...]:
            nodes = self._child(pair_key(nodes, tf.gather(points, ends)))
            alive = indices_of((nodes >= 0) & (ends < tf.gather(limits, starts)))
            starts, ends, nodes = (tf.gather(values, alive) for values in (starts, ends + 1, nodes))
            numbers = tf.gather(self._numbers, nodes)
            whole = indices_of(numbers >= 0)
            new = (tf.gather(values, whole) for values in (starts, ends, numbers))
            return starts, ends, nodes, *(tf.concat(both, 0) for both in zip(found, new, strict=True))

        none = indices_of(points < 0)  # Not a constant, whose size a graph's optimizer would take for the result's.
        start = (iota(points), iota(points), 0 * points if roots is None else roots, none, none, none)
        points = tf.pad(points, [[0, 1]])
        return tf.while_loop(lambda starts, *_: tf.size(starts) > 0, descend, start, shape_invariants=(VECTOR,) * 6)[3:]

    def longest_matches(
        self, points: tf.Tensor, limits: tf.Tensor | None = None, roots: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """For each place, where its longest match ends and that match's number; or 0 and -1."""
        starts, ends, numbers = self.all_matches(points, limits, roots)
        best = tf.maximum(tf.math.unsorted_segment_max(iota(starts) + 1, starts, tf.size(points)), 0)
        return tf.gather(tf.pad(ends, [[1, 0]]), best), tf.gather(tf.pad(numbers, [[1, 0]], constant_values=-1), best)
