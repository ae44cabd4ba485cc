"""Adds a domain's words to a vocabulary."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfbert import limits
from tfbert.console import log
from tfbert.readers.lines import read_text
from tfbert.text.json_vocabulary import JsonVocabulary
from tfbert.text.library import normalized
from tfbert.text.rebuilding import BERT_NAMES, numbered, wordpiece_content
from tfbert.text.tokenizer import Tokenizer
from tfbert.text.tokenizer_files import BERT, added_token
from tfbert.text.vocabulary import SPECIAL_TOKENS, Vocabulary

# A letter or digit of a script that puts spaces around its words: not Thai, Lao, Burmese, Khmer or an East Asian one.
_SPACED = re.compile(r"(?![\u0e00-\u0eff\u1000-\u11ff\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\U00020000-\U0003ffff])\w")


class Extended(NamedTuple):
    vocabulary: Any
    pieces: Mapping[int, list[int]]  # For each new id, the old ones that spelt its token.


def read_new_tokens(path: Path) -> tuple[str, ...]:
    lines = read_text(path, limits.ADDED_TOKEN_CHARACTERS).split("\n")
    return tuple(dict.fromkeys(filter(None, map(str.strip, lines))))


def add_tokens(vocabulary: Any, tokens: Sequence[str]) -> Extended:
    """A word is not found inside a longer one. Under byte-level BPE it takes in the space before it, as others do."""
    old = _as_json(vocabulary)
    ids, new, taken = old.ids, dict[str, tuple[str, list[int]]](), []
    spelt = Tokenizer(vocabulary).ids(" " * old.keeps_spaces + token for token in tokens)
    for token, pieces, form in zip(tokens, spelt, normalized(old.content, tokens), strict=True):
        if token in ids:
            taken += [token] if pieces[1:] else []
        elif pieces[1:] or pieces == [old.unk_id]:
            new.setdefault(form, (token, pieces))
    if skipped := len(tokens) - len(new):
        log.info(f"{skipped:,} of the {len(tokens):,} tokens to add are in the vocabulary already.")
    if taken:
        log.warning(
            f"{', '.join(map(repr, taken[:5]))} cannot be added: each is a token already, for a part of a word."
        )
    if not new:
        return Extended(vocabulary, {})
    entries = [
        added_token(token, single_word=all(map(_SPACED.match, token[0] + token[-1])), lstrip=old.keeps_spaces)
        for token, _ in new.values()
    ]
    content = old.content | {"added_tokens": numbered([*old.content["added_tokens"], *entries], ids)}
    pieces_of = {index: pieces for index, (_, pieces) in enumerate(new.values(), len(old))}
    return Extended(JsonVocabulary(content, old.settings), pieces_of)


def _as_json(vocabulary: Any) -> JsonVocabulary:
    if isinstance(vocabulary, JsonVocabulary):
        return vocabulary
    assert isinstance(vocabulary, Vocabulary)
    content, settings = wordpiece_content(vocabulary.tokens, vocabulary.normalization, BERT_NAMES, BERT, "the model")
    special = numbered([added_token(token, special=True) for token in SPECIAL_TOKENS], vocabulary.ids)
    return JsonVocabulary(content | {"added_tokens": special}, settings | BERT_NAMES)
