"""The normalisers that work on characters one by one, and Unicode's normal forms."""

import functools
import unicodedata

import tensorflow as tf
from tokenizers import normalizers

from tfbert.text.steps.flat import VECTOR, Table, count_so_far, indices_of, iota, latest, pair_key, placed, previous
from tfbert.text.steps.stream import Stream
from tfbert.text.steps.unicode import CharacterMap

_HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)
_COMBINING_PLANES = range(0x20000)


class EachCharacter:
    def __init__(self, normalizer: normalizers.Normalizer) -> None:
        self._map = CharacterMap.of(normalizer)

    def __call__(self, stream: Stream) -> Stream:
        points, originals, _ = self._map(stream.points)
        return stream.take(originals)._replace(points=points)


class NormalForm:
    """NFC, NFD, NFKC or NFKD.

    Offsets go as in the library: a character has a `weight`, the number of old ones that it uses up. It stands for the
    first of them, or with a weight of 0 for the last that has been used.
    """

    def __init__(self, form: str) -> None:
        self._decompose = CharacterMap.of(normalizers.NFKD() if "K" in form else normalizers.NFD())
        self._class_of, self._composite_of = _combining_classes(), _composites() if form.endswith("C") else None

    def __call__(self, stream: Stream) -> Stream:
        points, _, places = self._decompose(stream.points)
        classes = self._class_of(points)
        order = _canonical_order(classes)
        points, classes, weights = (tf.gather(x, order) for x in (points, classes, tf.cast(places == 0, tf.int32)))
        if self._composite_of:
            start, shapes = (points, classes, weights, True), (VECTOR, VECTOR, VECTOR, tf.TensorShape([]))
            points, _, weights, _ = tf.while_loop(lambda *state: state[-1], self._compose, start, shapes)
        return stream.take(tf.cumsum(weights) - tf.maximum(weights, 1))._replace(points=points)

    def _compose(
        self, points: tf.Tensor, classes: tf.Tensor, weights: tf.Tensor, _: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        """Joins each starter with the first character that it can take."""
        assert self._composite_of
        size, starters, before = tf.size(points), previous(latest(classes == 0), 0), previous(classes, 0)
        composites = self._composite_of(pair_key(tf.gather(points, starters), points))
        able = (composites >= 0) & ((before == 0) | (before < classes))
        earliest = tf.math.unsorted_segment_min(tf.where(able, iota(points), size), starters, size)
        joins = tf.gather(earliest, starters) == iota(points)
        taken, kept = indices_of(joins), indices_of(~joins)
        takers = tf.gather(starters, taken)
        points = placed(tf.gather(composites, taken), takers, points)
        weights = tf.tensor_scatter_nd_add(weights, takers[:, None], tf.gather(weights, taken))
        return tf.gather(points, kept), tf.gather(classes, kept), tf.gather(weights, kept), tf.size(taken) > 0


def _canonical_order(classes: tf.Tensor) -> tf.Tensor:
    """Sorts each run of combining marks by their classes."""
    marks = indices_of(classes > 0)
    keys = pair_key(tf.gather(count_so_far(classes == 0), marks), tf.gather(classes, marks))
    return placed(tf.gather(marks, tf.math.top_k(-keys, tf.size(keys)).indices), marks, iota(classes))


@functools.cache
def _combining_classes() -> Table:
    decompose = normalizers.NFD().normalize_str

    def is_known(mark: str) -> bool:
        """To the library. A character that it does not know keeps the marks around it from being sorted."""
        return not decompose(f"\u0345{mark}\u0334").startswith("\u0345")

    marks = [mark for mark in map(chr, _COMBINING_PLANES) if unicodedata.combining(mark) and is_known(mark)]
    return Table(map(ord, marks), map(unicodedata.combining, marks), missing=0)


@functools.cache
def _composites() -> Table:
    compose, pairs = normalizers.NFC().normalize_str, {}
    for point in _COMBINING_PLANES:
        parts = unicodedata.decomposition(chr(point)).split()
        if point in _HANGUL_SYLLABLES:
            letters = unicodedata.normalize("NFD", chr(point))
            pairs[ord(unicodedata.normalize("NFC", letters[:-1])), ord(letters[-1])] = point
        elif len(parts) == 2 and not parts[0].startswith("<"):
            first, second = (int(part, 16) for part in parts)
            if compose(chr(first) + chr(second)) == chr(point):
                pairs[first, second] = point
    return Table.of_pairs(pairs)
