"""The steps that split a stream: at its added tokens, and into words."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfbert.text.characters import CODE_POINTS, SPACE
from tfbert.text.steps.flat import (
    ADDED_TOKEN,
    TEXT_START,
    Step,
    Stream,
    count_at,
    following,
    gather_each,
    indices_of,
    iota,
    placed,
    previous,
    reached,
    utf8_widths,
)
from tfbert.text.steps.tables import CharacterTable, Trie, is_in, is_solitary, is_whitespace

_LETTER, _NUMBER, _BLANK, _OTHER, _MARK = range(5)


class AddedTokens:
    """Turns each added token into one mark. It takes the longest matches, from the left.

    Args:
        entries: As in the `added_tokens` of a tokenizer.json, with `content` in the form in which it is to be found.
        trim: Whether a token's offsets leave out the spaces that it swallows.
    """

    def __init__(self, entries: Sequence[Mapping[str, Any]], trim: bool) -> None:
        opens = np.zeros(CODE_POINTS, bool)
        opens[[ord(entry["content"][0]) for entry in entries if entry["content"]]] = True
        self._opens_token = CharacterTable(opens)
        self._trie = Trie([entry["content"] for entry in entries])
        self._columns = {key: [entry[key] for entry in entries] for key in ("id", "single_word", "lstrip", "rstrip")}
        self._trim = trim

    def __call__(self, stream: Stream) -> Stream:
        firsts, stops, numbers = self._matches(stream.points)
        lefts, rights = self._with_spaces(stream.points, firsts, stops, numbers)
        shown_from, shown_to = (firsts, stops) if self._trim else (lefts, rights)
        marked = stream._replace(
            points=placed(ADDED_TOKEN + tf.gather(self._columns["id"], numbers), firsts, stream.points),
            starts=placed(tf.gather(stream.starts, shown_from), firsts, stream.starts),
            ends=placed(tf.gather(stream.ends, shown_to - 1), firsts, stream.ends),
        )
        size = tf.size(stream.points) + 1
        is_outside = tf.cumsum(count_at(lefts, size) - count_at(rights, size))[:-1] == 0
        return marked.only(marked.is_mark | is_outside)

    def _matches(self, points: tf.Tensor) -> list[tf.Tensor]:
        """Where each match begins and stops, and the number of its entry."""
        firsts = indices_of(self._opens_token(points))
        stops, numbers = self._trie.longest_matches(points, firsts, 0 * firsts + tf.size(points))
        firsts, stops, numbers = gather_each(indices_of(numbers >= 0), firsts, stops, numbers)
        chosen = reached(iota(firsts)[:1], tf.searchsorted(firsts, stops))
        if any(self._columns["single_word"]):
            wordy = tf.pad(is_in(points, "word_characters"), [[0, 1]])
            in_a_word = tf.gather(wordy, firsts - 1) | tf.gather(wordy, stops)
            chosen &= ~(in_a_word & tf.gather(self._columns["single_word"], numbers))
        return gather_each(indices_of(chosen), firsts, stops, numbers)

    def _with_spaces(
        self, points: tf.Tensor, firsts: tf.Tensor, stops: tf.Tensor, numbers: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Where each match begins and stops once it has swallowed the spaces beside it."""
        if not any(self._columns["lstrip"] + self._columns["rstrip"]):
            return firsts, stops
        solid = tf.concat([indices_of(~is_whitespace(points)), [tf.size(points)]], 0)
        rights = tf.minimum(tf.gather(solid, tf.searchsorted(solid, stops)), following(firsts, tf.size(points)))
        rights = tf.where(tf.gather(self._columns["rstrip"], numbers), rights, stops)
        lefts = tf.maximum(tf.gather(solid, tf.searchsorted(solid, firsts) - 1) + 1, previous(rights, 0))
        return tf.where(tf.gather(self._columns["lstrip"], numbers), lefts, firsts), rights


def pre_tokenizer(settings: Mapping[str, Any]) -> Step:
    """The step for a pre-tokenizer of a tokenizer.json."""
    steps: dict[str, Step] = {
        "BertPreTokenizer": _split_as_bert,
        "ByteLevel": functools.partial(_split_into_bytes, settings),
        "Metaspace": functools.partial(_split_at_metaspace, settings),
        "Whitespace": _split_words_from_signs,
        "WhitespaceSplit": _split_at_whitespace,
    }
    return steps[settings["type"]]


def set_signs_apart(stream: Stream) -> Stream:
    """Puts a space on each side of every sign and Chinese character, as in text that has been split into words."""
    solitary = is_solitary(stream.points)
    solid = ~is_whitespace(stream.points) & (stream.points != TEXT_START)
    touches_previous = solid & previous(solid, False) & ~stream.is_mark
    return stream.prefix((solitary | previous(solitary, False)) & touches_previous, SPACE)


def _split_at_whitespace(stream: Stream) -> Stream:
    blank = is_whitespace(stream.points)
    return stream.split_at(previous(blank, False)).only(~blank)


def _split_words_from_signs(stream: Stream) -> Stream:
    wordy = is_in(stream.points, "word_characters")
    return _split_at_whitespace(stream.split_at(wordy != previous(wordy, False)))


def _split_as_bert(stream: Stream) -> Stream:
    punctuation = is_in(stream.points, "punctuation")
    return _split_at_whitespace(stream.split_at(punctuation | previous(punctuation, False)))


def _split_at_metaspace(settings: Mapping[str, Any], stream: Stream) -> Stream:
    """Turns spaces into the `replacement` of the settings, with which every word then begins."""
    point = ord(settings["replacement"])
    stream = stream._replace(points=tf.where(stream.points == SPACE, point, stream.points))
    if settings["prepend_scheme"] != "never":
        opens = stream.begins_word | previous(stream.is_mark, False)
        if settings["prepend_scheme"] == "first":
            opens = (previous(stream.points, 0) == TEXT_START) & (stream.starts == previous(stream.ends, 0))
        stream = stream.prefix(opens & ~stream.is_mark & (stream.points != point), point)
    return stream.split_at(stream.points == point)


def _split_into_bytes(settings: Mapping[str, Any], stream: Stream) -> Stream:
    """Splits into words as GPT-2 does, and then turns each character into its UTF-8 bytes."""
    if settings["add_prefix_space"]:
        stream = stream.prefix(previous(stream.is_mark, False) & ~stream.is_mark & (stream.points != SPACE), SPACE)
    widths = tf.where(stream.is_mark, 1, utf8_widths(stream.points))
    copies, originals, numbers = stream.split_at(_begins_gpt2_word(stream)).expand(widths)
    widths = tf.gather(widths, originals)
    high_bits = tf.bitwise.right_shift(copies.points, 6 * (widths - 1 - numbers))
    leading = tf.gather([0, 0, 0xC0, 0xE0, 0xF0], widths) + high_bits
    return copies._replace(points=tf.where(numbers == 0, leading, 0x80 + high_bits % 64))


def _begins_gpt2_word(stream: Stream) -> tf.Tensor:
    """A word is a run of letters, of numbers or of other signs, with one space before it; or an English ending."""
    points = stream.points
    kinds = tf.where(stream.is_mark, _MARK, _OTHER)
    kinds = tf.where(is_in(points, "letters"), _LETTER, kinds)
    kinds = tf.where(is_in(points, "numbers"), _NUMBER, kinds)
    kinds = tf.where(is_whitespace(points), _BLANK, kinds)
    visible = (kinds != _BLANK) & (kinds != _MARK)
    begins = (kinds != previous(kinds, _MARK)) & ~(visible & (previous(points, 0) == SPACE))
    begins |= (kinds == _BLANK) & following(visible, False)

    second = following(points, 0)
    third = following(second, 0)
    apostrophe = begins & (points == ord("'"))
    short = apostrophe & tf.reduce_any([second == ord(letter) for letter in "stmd"], 0)
    long = apostrophe & tf.reduce_any([(second == ord(a)) & (third == ord(b)) for a, b in ("re", "ve", "ll")], 0)
    after_ending = previous(previous(short | previous(long, False), False), False)
    return (begins & ~previous(short | long, False)) | after_ending
