"""The normalisers that work on characters one by one, and Unicode's normal forms."""

import functools
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import tensorflow as tf

from tfbert.text import characters
from tfbert.text.steps.flat import VECTOR, Table, count_so_far, indices_of, iota, latest, pair_key, placed, previous
from tfbert.text.steps.stream import Stream
from tfbert.text.steps.unicode import CharacterMap

Changes = dict[int, Sequence[int]]  # What each character becomes, if not itself.
_SPACE = ord(" ")


class EachCharacter:
    """The normaliser of a tokenizer.json that has these settings."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._map = CharacterMap(functools.reduce(_one_after_the_other, _stages(settings), {}))

    def __call__(self, stream: Stream) -> Stream:
        points, originals, _ = self._map(stream.points)
        return stream.take(originals)._replace(points=points)


def _stages(settings: Mapping[str, Any]) -> Iterator[Changes]:
    def replaced(name: str, *by: int) -> Changes:
        return dict.fromkeys(characters.members(name), by)

    if settings["type"] == "StripAccents":
        yield replaced("marks")
    if settings["type"] == "Nmt":
        yield replaced("nmt_deleted") | replaced("nmt_whitespace", _SPACE)
    if settings.get("clean_text"):
        yield replaced("deleted") | replaced("whitespace", _SPACE)
    if settings.get("handle_chinese_chars"):
        yield {point: [_SPACE, point, _SPACE] for point in characters.members("chinese")}
    if settings.get("lowercase") if settings.get("strip_accents") is None else settings["strip_accents"]:
        yield replaced("accents") | characters.unaccented()
    if settings["type"] == "Lowercase" or settings.get("lowercase"):
        yield characters.mapping("lowercase")


def _one_after_the_other(first: Changes, second: Changes) -> Changes:
    return second | {old: [new for part in parts for new in second.get(part, [part])] for old, parts in first.items()}


class NormalForm:
    """NFC, NFD, NFKC or NFKD.

    Offsets go as in the library: a character has a `weight`, the number of old ones that it uses up. It stands for the
    first of them, or with a weight of 0 for the last that has been used.
    """

    def __init__(self, form: str) -> None:
        self._decompose = CharacterMap(_decompositions("NFKD" if "K" in form else "NFD"))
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


def _decompositions(form: Literal["NFD", "NFKD"]) -> Changes:
    """Unicode never changes those of a character that it has, so Python's hold for all that the library knows."""
    found = {point: unicodedata.normalize(form, chr(point)) for point in characters.members("decomposable")}
    return {point: [*map(ord, parts)] for point, parts in found.items() if parts != chr(point)}


@functools.cache
def _combining_classes() -> Table:
    marks = characters.members("combining")
    return Table(marks, map(unicodedata.combining, map(chr, marks)), missing=0)


@functools.cache
def _composites() -> Table:
    pairs = {}
    for point in characters.members("decomposable"):
        parts = unicodedata.decomposition(chr(point)).split()
        if point in characters.HANGUL_SYLLABLES:
            letters = unicodedata.normalize("NFD", chr(point))
            pairs[ord(unicodedata.normalize("NFC", letters[:-1])), ord(letters[-1])] = point
        elif len(parts) == 2 and not parts[0].startswith("<") and unicodedata.is_normalized("NFC", chr(point)):
            pairs[int(parts[0], 16), int(parts[1], 16)] = point
    return Table.of_pairs(pairs)
