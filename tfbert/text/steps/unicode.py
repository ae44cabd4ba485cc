"""Sets and mappings of characters. They are asked of the `tokenizers` library, whose Unicode is not Python's."""

import functools
import itertools
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import tensorflow as tf
import tokenizers

from tfbert.text import characters
from tfbert.text.steps.flat import Table, spread

WORD_CHARACTERS = r"[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\u200c\u200d]+"
_SEPARATOR = "\u0378"  # It is unassigned, so no normaliser makes it, changes it or joins it with anything.
_PRINTING_PLANES = (range(0xD800), range(0xE000, 0x34000), range(0xE0000, 0xE1000))
_ALL_PLANES = (range(0x378), range(0x379, 0xD800), range(0xE000, 0x110000))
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
def matching(pattern: str, around: str = "{}") -> CharacterSet:
    """The characters that a regular expression finds, when each is written as in `around`."""
    points = np.concatenate(_PRINTING_PLANES)
    text, width = "".join(map(around.format, map(chr, points.tolist()))), len(around) - 1
    found = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "removed", invert=True).pre_tokenize_str(text)
    return CharacterSet(np.concatenate([points[start // width : (end - 1) // width + 1] for _, (start, end) in found]))


def changes_by(normalizer: tokenizers.normalizers.Normalizer) -> Mapping[int, Sequence[int]]:
    """What each character becomes on its own, if not itself."""
    return _changes_by(pickle.dumps(normalizer))  # Equal normalisers are equal only as bytes.


@functools.cache
def _changes_by(pickled: bytes) -> Mapping[int, Sequence[int]]:
    before = [*map(chr, itertools.chain(*_ALL_PLANES))]
    after = pickle.loads(pickled).normalize_str(_SEPARATOR.join(before)).split(_SEPARATOR)
    return {ord(old): [*map(ord, new)] for old, new in zip(before, after, strict=True) if new != old}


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

    @classmethod
    def of(cls, normalizer: tokenizers.normalizers.Normalizer) -> Self:
        return cls(changes_by(normalizer))

    def __call__(self, points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """As `Replacements` gives them."""
        return self._replace(points, self._numbers(points))
