"""Sets and mappings of characters, in a graph."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfbert.text import characters
from tfbert.text.steps.flat import Table, spread

_WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


class CharacterSet:
    def __init__(self, points: Iterable[int]) -> None:
        members = np.unique(np.fromiter(points, np.int32))
        self._edges = np.setxor1d(members, members + 1)  # Where each range begins, and where it has ended.

    def __call__(self, points: tf.Tensor) -> tf.Tensor:
        return tf.searchsorted(self._edges, points, side="right") % 2 == 1


is_whitespace = CharacterSet(map(ord, _WHITESPACE))


def is_solitary(points: tf.Tensor) -> tf.Tensor:
    """Whether each is a word by itself."""
    return _solitary()(points)


@functools.cache
def _solitary() -> CharacterSet:
    return CharacterSet(characters.solitary())


def utf8_widths(points: tf.Tensor) -> tf.Tensor:
    return 1 + tf.searchsorted([0x80, 0x800, 0x10000], points, side="right")


@functools.cache
def character_set(name: str) -> CharacterSet:
    """One of those in characters.json."""
    return CharacterSet(characters.members(name))


class Replacements:
    """Numbered strings. Number -1 stands for the character that is there already."""

    def __init__(self, strings: Sequence[Sequence[int]]) -> None:
        counts = np.array([1, *map(len, strings)], np.int32)
        self._counts, self._starts = tf.constant(counts), tf.constant(np.cumsum(counts, dtype=np.int32) - counts)
        self._points = tf.constant(np.fromiter(itertools.chain([-1], *strings), np.int32))

    def __call__(self, points: tf.Tensor, numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The new characters, each with its original and its place among those that replace it."""
        originals, places = spread(tf.gather(self._counts, numbers + 1))
        new = tf.gather(self._points, tf.gather(tf.gather(self._starts, numbers + 1), originals) + places)
        return tf.where(new < 0, tf.gather(points, originals), new), originals, places


class CharacterMap:
    def __init__(self, changes: Mapping[int, Sequence[int]]) -> None:
        self._numbers, self._replace = Table(changes, range(len(changes))), Replacements([*changes.values()])

    def __call__(self, points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """As `Replacements` gives them."""
        return self._replace(points, self._numbers(points))
