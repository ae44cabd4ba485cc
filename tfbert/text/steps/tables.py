"""Tables in which a graph looks things up. They are constants, so there is nothing that a loader could leave empty."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import tensorflow as tf

from tfbert.text import characters
from tfbert.text.characters import CODE_POINTS
from tfbert.text.steps.flat import VECTOR, gather_each, indices_of, iota, spread

ITSELF = -1  # In a replacement, the character that is being replaced.
_BLOCK_BITS = 8


class CharacterTable:
    """A value for each code point, from an array [CODE_POINTS]. A mark has the value 0.

    Most blocks of code points are alike, and each distinct block is kept once.
    """

    def __init__(self, values: np.ndarray) -> None:
        size = 2**_BLOCK_BITS
        blocks = np.pad(values, (0, size)).reshape(-1, size)
        distinct: dict[bytes, int] = {}
        numbers = [distinct.setdefault(block.tobytes(), len(distinct)) for block in blocks]
        self._values = np.frombuffer(b"".join(distinct), values.dtype)
        self._shifts = ((numbers - np.arange(len(blocks))) * size).astype(np.int32)

    def __call__(self, points: tf.Tensor) -> tf.Tensor:
        points = tf.minimum(points, CODE_POINTS)
        return tf.gather(self._values, points + tf.gather(self._shifts, tf.bitwise.right_shift(points, _BLOCK_BITS)))


@functools.cache
def _character_set(*names: str) -> CharacterTable:
    return CharacterTable(characters.is_in(*names))


def is_in(points: tf.Tensor, *names: str) -> tf.Tensor:
    """Whether each code point is in one of these sets of characters.json."""
    return _character_set(*names)(points)


def is_solitary(points: tf.Tensor) -> tf.Tensor:
    """Whether BERT takes each code point for a word by itself."""
    return is_in(points, "punctuation", "chinese")


_WHITESPACE = characters.is_in("whitespace")
_WHITESPACE[characters.points_of("\v\f\x85")] = True  # characters.json lacks these, as BERT deletes them.
is_whitespace = CharacterTable(_WHITESPACE)


class Replacements:
    """Numbered strings of code points, by which characters are replaced."""

    def __init__(self, strings: Sequence[Sequence[int]]) -> None:
        counts = np.array([len(string) for string in strings], np.int32)
        self._counts = tf.constant(counts)
        self._starts = tf.constant(np.cumsum(counts, dtype=np.int32) - counts)
        self._points = tf.constant(np.fromiter(itertools.chain(*strings), np.int32))

    def __call__(self, points: tf.Tensor, numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Replaces each point by the string of its number. Gives the new points, their originals, and their places
        within their strings."""
        originals, places = spread(tf.gather(self._counts, numbers))
        new = tf.gather(self._points, tf.gather(tf.gather(self._starts, numbers), originals) + places)
        return tf.where(new == ITSELF, tf.gather(points, originals), new), originals, places


def pair_key(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """One int64 for two int32s, which sorts by the first."""
    return tf.cast(first, tf.int64) * 2**32 + tf.cast(second, tf.int64)


class PairTable:
    """A whole number for each of some pairs of whole numbers, and `missing` for any other pair."""

    def __init__(self, pair_keys: Iterable[int], values: Iterable[int], missing: int = -1) -> None:
        keys = np.append(np.fromiter(pair_keys, np.int64), np.iinfo(np.int64).max)
        order = np.argsort(keys)
        self._keys = tf.constant(keys[order])
        self._values = tf.constant(np.append(np.fromiter(values, np.int32), missing)[order], tf.int32)
        self._missing = missing

    @classmethod
    def of(cls, values: Mapping[tuple[int, int], int], missing: int = -1) -> Self:
        return cls((first * 2**32 + second for first, second in values), values.values(), missing)

    def __call__(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        keys = pair_key(first, second)
        places = tf.searchsorted(self._keys, keys)
        return tf.where(tf.gather(self._keys, places) == keys, tf.gather(self._values, places), self._missing)


class Trie:
    """Finds strings in a stream's code points. A string is known by its number; of two equal ones the later counts.

    Args:
        strings: What is to be found. None of them is empty.
        roots: For each string, 0 or 1. A search from one root finds only that root's strings.
    """

    def __init__(self, strings: Sequence[str], roots: Sequence[int] | None = None) -> None:
        lengths = np.array([len(string) for string in strings], np.int64)
        starts = np.cumsum(lengths) - lengths
        points = np.frombuffer("".join(strings).encode("utf-32-le"), np.uint32)
        nodes = np.array(roots or [0] * len(strings), np.int64)  # How far each string has come.
        edges = []
        count = 2
        for depth in range(lengths.max(initial=0)):
            alive = np.flatnonzero(lengths > depth)
            level, children = np.unique(nodes[alive] * 2**32 + points[starts[alive] + depth], return_inverse=True)
            nodes[alive] = count + children
            count += len(level)
            edges.append(level)
        self._child = PairTable(itertools.chain.from_iterable(edges), range(2, count))
        numbers = np.full(count, -1, np.int32)
        numbers[nodes] = np.arange(len(strings))
        self._numbers = tf.constant(numbers)

    def all_matches(
        self, points: tf.Tensor, starts: tf.Tensor, limits: tf.Tensor, roots: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Each match's search, end and number, shortest first. Search i reads from `starts[i]` to `limits[i]`."""
        padded = tf.pad(points, [[0, 1]])

        def descend(searches: tf.Tensor, ends: tf.Tensor, nodes: tf.Tensor, *found: tf.Tensor) -> tuple[tf.Tensor, ...]:
            nodes = self._child(nodes, tf.gather(padded, ends))
            alive = indices_of((nodes >= 0) & (ends < tf.gather(limits, searches)))
            searches, ends, nodes = gather_each(alive, searches, ends + 1, nodes)
            numbers = tf.gather(self._numbers, nodes)
            new = gather_each(indices_of(numbers >= 0), searches, ends, numbers)
            return searches, ends, nodes, *(tf.concat(both, 0) for both in zip(found, new, strict=True))

        none = indices_of(starts < 0)  # Not a constant, whose size a graph's optimizer would take for the result's.
        start = (iota(starts), starts, 0 * starts if roots is None else roots, none, none, none)
        return tf.while_loop(lambda searches, *_: tf.size(searches) > 0, descend, start, (VECTOR,) * 6)[3:]

    def longest_matches(
        self, points: tf.Tensor, starts: tf.Tensor, limits: tf.Tensor, roots: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """For each search, where its longest match ends and that match's number; or 0 and -1."""
        searches, ends, numbers = self.all_matches(points, starts, limits, roots)
        best = tf.maximum(tf.math.unsorted_segment_max(iota(searches) + 1, searches, tf.size(starts)), 0)
        return tf.gather(tf.pad(ends, [[1, 0]]), best), tf.gather(tf.pad(numbers, [[1, 0]], constant_values=-1), best)
