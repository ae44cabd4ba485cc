"""Adds a domain's words to a vocabulary."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tfbert import limits
from tfbert.console import log
from tfbert.readers.lines import read_text
from tfbert.text.tokenizer import Tokenizer
from tfbert.text.tokenizer_files import added_token
from tfbert.text.tokenizer_json import numbered
from tfbert.text.vocabulary import Vocabulary

# A letter or digit of a script that puts spaces around its words: not Thai, Lao, Burmese, Khmer or an East Asian one.
_SPACED = re.compile(r"(?![\u0e00-\u0eff\u1000-\u11ff\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\U00020000-\U0003ffff])\w")


class Extended(NamedTuple):
    vocabulary: Vocabulary
    pieces: Mapping[int, list[int]]  # For each new id, the old ones that spelt its token.


def read_new_tokens(path: Path) -> tuple[str, ...]:
    """The distinct tokens of a file that has one a line."""
    lines = [line.strip() for line in read_text(path, limits.ADDED_TOKEN_CHARACTERS).split("\n")]
    return tuple(dict.fromkeys(line for line in lines if line))


def add_tokens(old: Vocabulary, tokens: Sequence[str]) -> Extended:
    """Gives an id of its own to each token that the vocabulary spells in several pieces, or cannot spell.

    A new word is not found inside a longer one. Under byte-level BPE it takes in the space before it, as others do.
    """
    spelt = Tokenizer(old).ids(f" {token}" if old.keeps_spaces else token for token in tokens)
    new: dict[str, tuple[str, list[int]]] = {}  # Tokens and their pieces, by their normal forms.
    taken = []
    for token, pieces, form in zip(tokens, spelt, old.json.normalize(tokens), strict=True):
        if token in old.ids and len(pieces) > 1:
            taken.append(token)
        elif token not in old.ids and (len(pieces) > 1 or pieces == [old.unk_id]):
            new.setdefault(form, (token, pieces))
    if len(new) < len(tokens):
        log.info(f"{len(tokens) - len(new):,} of the {len(tokens):,} tokens to add are in the vocabulary already.")
    if taken:
        listed = ", ".join(map(repr, taken[:5]))
        log.warning(f"{listed} cannot be added: each is a token already, for a part of a word.")
    if not new:
        return Extended(old, {})
    entries = list(old.json.content["added_tokens"])
    for token, _ in new.values():
        is_word = bool(_SPACED.match(token[0]) and _SPACED.match(token[-1]))
        entries.append(added_token(token, single_word=is_word, lstrip=old.keeps_spaces))
    vocabulary = Vocabulary.from_json(old.json.content | {"added_tokens": numbered(entries, old.ids)}, old.settings)
    return Extended(vocabulary, {index: pieces for index, (_, pieces) in enumerate(new.values(), len(old))})
