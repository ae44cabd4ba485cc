"""Chooses the kind of tokenizer. WordPiece is the only one."""

import functools
from pathlib import Path

from tfbert.text.protocols import AnyTokenizer, AnyVocabulary
from tfbert.text.tokenizer import Tokenizer
from tfbert.text.vocabulary import Vocabulary


def read_vocabulary(path: Path, cased: bool | None = None) -> AnyVocabulary:
    """From a model folder or a vocabulary file."""
    return Vocabulary.from_folder(path, cased) if path.is_dir() else Vocabulary.from_file(path, cased)


@functools.lru_cache(4)  # Tracing a tokenizer's graphs takes longer than tokenizing a small file.
def tokenizer_for(vocabulary: AnyVocabulary, portable: bool = False) -> AnyTokenizer:
    """The graphs of a `portable` one have only TensorFlow's own ops."""
    assert isinstance(vocabulary, Vocabulary)
    return Tokenizer(vocabulary, portable)
