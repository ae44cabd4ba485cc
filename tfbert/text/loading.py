"""Chooses the kind of tokenizer, by its files and never by the model's family."""

import re
from pathlib import Path
from typing import Any

from tfbert import files
from tfbert.errors import UserError
from tfbert.text.json_vocabulary import JsonVocabulary
from tfbert.text.rebuilding import BERT_NAMES, names_in, rebuild, splits_as_bert
from tfbert.text.tokenizer_files import TokenizerFiles, expecting_known_shapes
from tfbert.text.vocabulary import SPECIAL_TOKENS, Vocabulary

_JSON_START = re.compile(rb'\s*\{\s*"\w+"\s*:')


def read_vocabulary(path: Path, cased: bool | None = None) -> Any:
    """From a model folder, a file of one token a line, or a tokenizer.json."""
    if not path.is_dir():
        return _from_json(path, cased) if _is_json(path) else Vocabulary.from_file(path, cased)
    found = TokenizerFiles(path)
    is_berts_own = BERT_NAMES.items() <= names_in(found).items() and found.added.keys() <= set(SPECIAL_TOKENS)
    with expecting_known_shapes(path):
        return Vocabulary.from_files(found, cased) if is_berts_own and splits_as_bert(found) else rebuild(found, cased)


def _is_json(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_JSON_START.match(file.read(256).removeprefix(b"\xef\xbb\xbf")))


def _from_json(path: Path, cased: bool | None) -> JsonVocabulary:
    vocabulary = JsonVocabulary(files.read_json(path), {}, str(path))
    if cased not in (None, vocabulary.cased):
        raise UserError(f"{path} fixes its casing: leave out --{'cased' if cased else 'uncased'}.")
    return vocabulary
