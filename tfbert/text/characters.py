"""What transformers' tokenizers do with each Unicode character, and BERT's part of it as arrays for a graph.

The facts are in characters.json rather than taken from `unicodedata`, whose Unicode version changes with Python's
and differs from the one behind transformers' tokenizer in several hundred characters. In that file a set is a list
of inclusive `first:last` ranges and a mapping a list of `from:to:to...` entries, all in hexadecimal.
"""

import functools
import importlib.resources
import json
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A character's kind: part of a word, a word by itself (punctuation, Chinese), or a separator.
LETTER, SOLITARY, SPACE = 0, 1, 2
KINDS = 4
BLOCK = 256
HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)


class CharacterTable(NamedTuple):
    """Code point p has rule `r = rules[blocks[p // BLOCK] * BLOCK + p % BLOCK]`.

    It becomes the `counts[r]` characters from `outputs[starts[r]]` on. An output is `code point * KINDS + kind`,
    where code point 0 stands for p itself. Two levels keep the table small, as most blocks are alike.
    """

    blocks: np.ndarray
    rules: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    outputs: np.ndarray


@functools.cache
def _facts() -> dict[str, list[list[int]]]:
    stored = json.loads(importlib.resources.files("tfbert.text").joinpath("characters.json").read_text())
    return {
        name: [[int(point, 16) for point in entry.split(":")] for entry in " ".join(lines).split()]
        for name, lines in stored.items()
    }


def members(name: str) -> list[int]:
    return [point for first, last in _facts()[name] for point in range(first, last + 1)]


def mapping(name: str) -> dict[int, Sequence[int]]:
    return {entry[0]: entry[1:] for entry in _facts()[name]}


def unaccented() -> dict[int, Sequence[int]]:
    """What stripping accents makes of the characters that it changes and does not remove."""
    syllables = {point: [*map(ord, unicodedata.normalize("NFD", chr(point)))] for point in HANGUL_SYLLABLES}
    return mapping("unaccented") | syllables


def accents() -> set[str]:
    """The marks that stripping accents removes."""
    return set(map(chr, members("accents")))


def solitary() -> list[int]:
    """The characters that are words by themselves."""
    return members("punctuation") + members("chinese")


@functools.cache
def character_table(lowercase: bool, strip_accents: bool, split_chinese: bool) -> CharacterTable:
    facts = _facts()

    def is_in(name: str) -> np.ndarray:
        found = np.zeros(0x110000, bool)
        for first, last in facts[name]:
            found[first : last + 1] = True
        return found

    kinds = np.where(is_in("punctuation") | (is_in("chinese") & split_chinese), SOLITARY, LETTER)
    kinds[is_in("whitespace")] = SPACE
    # The first rules keep the character and are numbered by its kind; the next one deletes it.
    results: list[list[int]] = [[LETTER], [SOLITARY], [SPACE], []]
    rules = np.where(is_in("deleted") | (is_in("accents") & strip_accents), 3, kinds).astype(np.int32)

    bare, lower = unaccented() if strip_accents else {}, mapping("lowercase") if lowercase else {}
    for point in sorted(bare.keys() | lower.keys()):
        changed = [low for part in bare.get(point, [point]) for low in lower.get(part, [part])]
        rules[point] = len(results)
        results.append([new * KINDS + max(kinds[point], kinds[new]) for new in changed])

    distinct: dict[bytes, int] = {}
    blocks = [distinct.setdefault(block.tobytes(), len(distinct)) for block in rules.reshape(-1, BLOCK)]
    counts = np.array([len(result) for result in results], np.int32)
    return CharacterTable(
        blocks=np.array(blocks, np.int32),
        rules=np.frombuffer(b"".join(distinct), np.int32),
        starts=np.cumsum(counts, dtype=np.int32) - counts,
        counts=counts,
        outputs=np.array([output for result in results for output in result], np.int32),
    )
