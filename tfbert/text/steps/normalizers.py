"""The normalisers: steps that change a text's characters before it is split into words."""

import base64
import functools
import unicodedata
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from tfbert.text import characters
from tfbert.text.characters import CODE_POINTS, SPACE, points_of
from tfbert.text.steps.flat import (
    SCALAR,
    VECTOR,
    Step,
    Stream,
    count_so_far,
    following,
    gather_each,
    indices_of,
    iota,
    latest,
    placed,
    previous,
    utf8_widths,
)
from tfbert.text.steps.tables import ITSELF, CharacterTable, PairTable, Replacements, Trie, is_in, pair_key

_SHORT_GRAPHEME = 5  # Bytes.


@functools.lru_cache(4)
def normalizer(**settings: Any) -> Step:
    """The step for a normaliser of a tokenizer.json."""
    if settings["type"] == "Precompiled":
        return Precompiled(settings["precompiled_charsmap"])
    if settings["type"].startswith("NF"):
        return NormalForm(settings["type"])
    return EachCharacter(settings)


class EachCharacter:
    """A normaliser that looks at one character at a time: BertNormalizer, Lowercase, StripAccents or Nmt."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        kind = settings["type"]
        lowers = kind == "Lowercase" or settings.get("lowercase")
        strips = settings.get("lowercase") if settings.get("strip_accents") is None else settings["strip_accents"]
        strings = [[ITSELF]]
        numbers = np.zeros(CODE_POINTS, np.int32)
        for applies, name, string in [
            (kind == "StripAccents", "marks", []),
            (kind == "Nmt", "nmt_deleted", []),
            (kind == "Nmt", "nmt_whitespace", [SPACE]),
            (settings.get("clean_text"), "deleted", []),
            (settings.get("clean_text"), "whitespace", [SPACE]),
            (settings.get("handle_chinese_chars"), "chinese", [SPACE, ITSELF, SPACE]),
            (strips, "accents", []),
        ]:
            if applies:
                numbers[characters.is_in(name)] = len(strings)
                strings.append(string)

        # What is left of a character then loses its accents, and then its capitals.
        bare = characters.unaccented() if strips else {}
        lower = characters.mapping("lowercase") if lowers else {}
        for point in sorted(bare.keys() | lower.keys()):
            changed = [low for part in bare.get(point, [point]) for low in lower.get(part, [part])]
            strings.append([new for old in strings[numbers[point]] for new in (changed if old == ITSELF else [old])])
            numbers[point] = len(strings) - 1
        self._number_of = CharacterTable(numbers)
        self._replace = Replacements(strings)

    def __call__(self, stream: Stream) -> Stream:
        points, originals, _ = self._replace(stream.points, self._number_of(stream.points))
        return stream.take(originals)._replace(points=points)


class NormalForm:
    """One of Unicode's normal forms: NFC, NFD, NFKC or NFKD.

    Offsets go as in the `tokenizers` library: a character has a weight, the number of old ones that it uses up. It
    stands for the first of them, or with a weight of 0 for the last that has been used.
    """

    def __init__(self, form: str) -> None:
        decompositions = _decompositions("NFKD" if "K" in form else "NFD")
        self._number_of = _table_of({point: number for number, point in enumerate(decompositions, 1)})
        self._decompose = Replacements([[ITSELF], *decompositions.values()])
        self._class_of = _table_of({mark: unicodedata.combining(chr(mark)) for mark in characters.members("combining")})
        self._composite_of = PairTable.of(_composites()) if form.endswith("C") else None

    def __call__(self, stream: Stream) -> Stream:
        points, _, places = self._decompose(stream.points, self._number_of(stream.points))
        classes = self._class_of(points)
        weights = tf.cast(places == 0, tf.int32)
        points, classes, weights = gather_each(_canonical_order(classes), points, classes, weights)
        if self._composite_of:
            start = (points, classes, weights, True)
            shapes = (VECTOR, VECTOR, VECTOR, SCALAR)
            points, _, weights, _ = tf.while_loop(lambda *state: state[-1], self._compose, start, shapes)
        return stream.take(tf.cumsum(weights) - tf.maximum(weights, 1))._replace(points=points)

    def _compose(self, points: tf.Tensor, classes: tf.Tensor, weights: tf.Tensor, _: tf.Tensor) -> tuple[Any, ...]:
        """Joins each starter with the first character that it can take, and says whether any was joined."""
        assert self._composite_of
        size = tf.size(points)
        starters = previous(latest(classes == 0), 0)
        class_before = previous(classes, 0)
        composites = self._composite_of(tf.gather(points, starters), points)
        able = (composites >= 0) & ((class_before == 0) | (class_before < classes))
        earliest = tf.math.unsorted_segment_min(tf.where(able, iota(points), size), starters, size)
        joins = tf.gather(earliest, starters) == iota(points)
        taken = indices_of(joins)
        takers = tf.gather(starters, taken)
        points = placed(tf.gather(composites, taken), takers, points)
        weights = tf.tensor_scatter_nd_add(weights, takers[:, None], tf.gather(weights, taken))
        return *gather_each(indices_of(~joins), points, classes, weights), tf.size(taken) > 0


def _table_of(values: Mapping[int, int]) -> CharacterTable:
    table = np.zeros(CODE_POINTS, np.int32)
    table[list(values)] = list(values.values())
    return CharacterTable(table)


def _canonical_order(classes: tf.Tensor) -> tf.Tensor:
    """The order in which each run of combining marks is sorted by their classes."""
    marks = indices_of(classes > 0)
    keys = pair_key(tf.gather(count_so_far(classes == 0), marks), tf.gather(classes, marks))
    return placed(tf.gather(marks, tf.math.top_k(-keys, tf.size(keys)).indices), marks, iota(classes))


def _decompositions(form: Literal["NFD", "NFKD"]) -> dict[int, list[int]]:
    """What each character decomposes into. Unicode never changes that, so Python's hold for all the library knows."""
    found = {point: unicodedata.normalize(form, chr(point)) for point in characters.members("decomposable")}
    return {point: points_of(parts) for point, parts in found.items() if parts != chr(point)}


def _composites() -> dict[tuple[int, int], int]:
    """The character that each pair composes into."""
    pairs = {}
    for point in characters.members("decomposable"):
        parts = unicodedata.decomposition(chr(point)).split()
        if point in characters.HANGUL_SYLLABLES:
            letters = unicodedata.normalize("NFD", chr(point))
            pairs[ord(unicodedata.normalize("NFC", letters[:-1])), ord(letters[-1])] = point
        elif len(parts) == 2 and not parts[0].startswith("<") and unicodedata.is_normalized("NFC", chr(point)):
            pairs[int(parts[0], 16), int(parts[1], 16)] = point
    return pairs


class Precompiled:
    """SentencePiece's normaliser, as the `tokenizers` library reads its rules.

    A short grapheme is replaced whole, by the first rule that fits its start. Any other character is looked up alone.
    """

    def __init__(self, charsmap: str) -> None:
        rules = _read_rules(base64.b64decode(charsmap))
        self._trie = Trie(list(rules))
        self._replace = Replacements([[ITSELF], *(points_of(new) for new in rules.values()), []])
        self._deletion = len(rules) + 1

    def __call__(self, stream: Stream) -> Stream:
        points = stream.points
        begins = _begins_grapheme(stream)
        grapheme = count_so_far(begins) - 1
        stops = tf.gather(following(indices_of(begins), tf.size(points)), grapheme)
        is_short = tf.gather(tf.math.segment_sum(utf8_widths(points), grapheme), grapheme) <= _SHORT_GRAPHEME
        limits = tf.where(begins & is_short, stops, iota(points) + 1)
        _, rules = self._trie.longest_matches(points, iota(points), limits)
        is_replaced = is_short & tf.gather(tf.gather(rules, indices_of(begins)) >= 0, grapheme)
        new, originals, places = self._replace(points, tf.where(is_replaced & ~begins, self._deletion, rules + 1))
        return stream.take(tf.minimum(originals + places, tf.gather(limits, originals) - 1))._replace(points=new)


def _begins_grapheme(stream: Stream) -> tf.Tensor:
    """Whether each character begins a grapheme. Unicode's further rules join only what is too long to be short."""
    points = stream.points
    alone = is_in(points, "whole_grapheme") | stream.is_mark
    joins = is_in(points, "extends_grapheme") | previous(is_in(points, "prepends_grapheme"), False)
    joins &= ~alone & ~previous(alone, True)
    return ~(joins | ((points == ord("\n")) & (previous(points, 0) == ord("\r"))))


def _read_rules(charsmap: bytes) -> dict[str, str]:
    """The rules that can apply. The bytes are a size, a double-array trie of that size, and the replacements."""
    size = int.from_bytes(charsmap[:4], "little")
    units = np.frombuffer(charsmap[4 : 4 + size], "<u4").astype(np.int64)
    strings = charsmap[4 + size :]
    offsets = (units >> 10) << ((units & 512) >> 6)
    labels = units & 0x800000FF
    has_leaf = (units >> 8) & 1
    all_bytes = np.arange(1, 256)
    rules = {}
    parents = [(b"", offsets[0])]
    for _ in range(_SHORT_GRAPHEME):
        children = []
        for key, node in parents:
            for byte in all_bytes[labels.take(node ^ all_bytes, mode="clip") == all_bytes].tolist():
                longer = key + bytes([byte])
                child = node ^ byte ^ offsets[node ^ byte]
                if has_leaf[node ^ byte]:
                    start = units[child] & 0x7FFFFFFF
                    rules[longer.decode()] = strings[start : strings.index(0, start)].decode()
                else:
                    children.append((longer, child))
        parents = children
    return rules
