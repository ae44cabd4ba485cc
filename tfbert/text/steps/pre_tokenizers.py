"""The steps that split a stream into words."""

import tensorflow as tf

from tfbert.text.steps.flat import following, previous
from tfbert.text.steps.stream import TEXT_START, Stream
from tfbert.text.steps.unicode import character_set, is_solitary, is_whitespace, utf8_widths

_SPACE = ord(" ")
_LETTER, _NUMBER, _BLANK, _OTHER, _MARK = range(5)


def split_at_whitespace(stream: Stream) -> Stream:
    blank = is_whitespace(stream.points)
    return stream.split_at(previous(blank, False)).only(~blank)


def split_words_from_signs(stream: Stream) -> Stream:
    wordy = character_set("word_characters")(stream.points)
    return split_at_whitespace(stream.split_at(wordy != previous(wordy, False)))


def split_as_bert(stream: Stream) -> Stream:
    punctuation = character_set("punctuation")(stream.points)
    return split_at_whitespace(stream.split_at(punctuation | previous(punctuation, False)))


def set_signs_apart(stream: Stream) -> Stream:
    """With a space on each side of every sign and Chinese character, as in text that has been split into words."""
    solitary, solid = is_solitary(stream.points), ~is_whitespace(stream.points) & (stream.points != TEXT_START)
    return stream.prefix(
        (solitary | previous(solitary, False)) & solid & previous(solid, False) & ~stream.is_mark, _SPACE
    )


def split_at_metaspace(stream: Stream, replacement: str, prepend_scheme: str) -> Stream:
    """Spaces become the `replacement`, with which every word then begins."""
    point = ord(replacement)
    stream = stream._replace(points=tf.where(stream.points == _SPACE, point, stream.points))
    if prepend_scheme != "never":
        opens = stream.begins_word | previous(stream.is_mark, False)
        if prepend_scheme == "first":
            opens = (previous(stream.points, 0) == TEXT_START) & (stream.starts == previous(stream.ends, 0))
        stream = stream.prefix(opens & ~stream.is_mark & (stream.points != point), point)
    return stream.split_at(stream.points == point)


class ByteLevel:
    """Splits as GPT-2's regular expression does, and then turns each character into its UTF-8 bytes.

    A word is a run of letters, of numbers or of other signs, with one space before it; or an English ending.
    """

    def __init__(self, add_prefix_space: bool) -> None:
        self._add_prefix_space = add_prefix_space
        self._kinds = {_LETTER: character_set("letters"), _NUMBER: character_set("numbers"), _BLANK: is_whitespace}

    def __call__(self, stream: Stream) -> Stream:
        if self._add_prefix_space:
            stream = stream.prefix(
                previous(stream.is_mark, False) & ~stream.is_mark & (stream.points != _SPACE), _SPACE
            )
        return _as_bytes(stream.split_at(self._begins_word(stream)))

    def _begins_word(self, stream: Stream) -> tf.Tensor:
        points, kinds = stream.points, tf.where(stream.is_mark, _MARK, _OTHER)
        for kind, is_of_kind in self._kinds.items():
            kinds = tf.where(is_of_kind(points), kind, kinds)
        visible = (kinds != _BLANK) & (kinds != _MARK)
        begins = (kinds != previous(kinds, _MARK)) & ~(visible & (previous(points, 0) == _SPACE))
        begins |= (kinds == _BLANK) & following(visible, False)

        second = following(points, 0)
        third = following(second, 0)
        apostrophe = begins & (points == ord("'"))
        short = apostrophe & tf.reduce_any([second == ord(letter) for letter in "stmd"], 0)
        long = apostrophe & tf.reduce_any([(second == ord(a)) & (third == ord(b)) for a, b in ("re", "ve", "ll")], 0)
        after_ending = previous(previous(short | previous(long, False), False), False)
        return (begins & ~previous(short | long, False)) | after_ending


def _as_bytes(stream: Stream) -> Stream:
    widths = tf.where(stream.is_mark, 1, utf8_widths(stream.points))
    copies, originals, numbers = stream.expand(widths)
    widths = tf.gather(widths, originals)
    high_bits = tf.bitwise.right_shift(copies.points, 6 * (widths - 1 - numbers))
    leading = tf.gather([0, 0, 0xC0, 0xE0, 0xF0], widths) + high_bits
    return copies._replace(points=tf.where(numbers == 0, leading, 0x80 + high_bits % 64))
