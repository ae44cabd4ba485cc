"""What transformers' tokenizers do with each Unicode character, and how a byte-level vocabulary spells each byte.

The facts are in characters.json rather than taken from `unicodedata`, whose Unicode version changes with Python's
and differs from the one behind transformers' tokenizer in several hundred characters. In that file a set is a list
of inclusive `first:last` ranges and a mapping a list of `from:to:to...` entries, all in hexadecimal.
"""

import functools
import importlib.resources
import itertools
import json
import unicodedata

import numpy as np

CODE_POINTS = 0x110000
HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)
SPACE = ord(" ")

# A printable byte is spelt as itself, and the others as the characters from U+0100 on.
_SPARE = map(chr, itertools.count(256))
BYTE_TOKENS = tuple(chr(byte) if chr(byte).isprintable() and byte != SPACE else next(_SPARE) for byte in range(256))
_BYTES = {ord(token): byte for byte, token in enumerate(BYTE_TOKENS)}


def bytes_of(token: str) -> bytes:
    """The bytes that a token of a byte-level vocabulary stands for."""
    return token.translate(_BYTES).encode("latin-1", "replace")


@functools.cache
def _facts(name: str) -> list[list[int]]:
    stored = json.loads(importlib.resources.files("tfbert.text").joinpath("characters.json").read_text())
    return [[int(point, 16) for point in entry.split(":")] for entry in " ".join(stored[name]).split()]


def is_in(*names: str) -> np.ndarray:
    """For each code point, whether it is in one of these sets."""
    found = np.zeros(CODE_POINTS, bool)
    for name in names:
        for first, last in _facts(name):
            found[first : last + 1] = True
    return found


def members(*names: str) -> list[int]:
    """The code points that are in one of these sets."""
    return np.flatnonzero(is_in(*names)).tolist()


def solitary() -> list[int]:
    """The code points that BERT takes for words by themselves."""
    return members("punctuation", "chinese")


def mapping(name: str) -> dict[int, list[int]]:
    """What a mapping makes of each code point that it changes."""
    return {entry[0]: entry[1:] for entry in _facts(name)}


def points_of(text: str) -> list[int]:
    return [ord(character) for character in text]


def unaccented() -> dict[int, list[int]]:
    """What stripping accents makes of each code point that it changes and does not remove."""
    syllables = {point: points_of(unicodedata.normalize("NFD", chr(point))) for point in HANGUL_SYLLABLES}
    return mapping("unaccented") | syllables
