"""All that tasks, workflows and serving may know of a tokenizer."""

from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tfbert.text.template import Template

TEXTS = [tf.TensorSpec([None], tf.string)]


class Tokens(NamedTuple):
    """Each is [texts, (tokens)]. Offsets count the Unicode characters of the text as it was given."""

    ids: tf.RaggedTensor
    starts: tf.RaggedTensor
    ends: tf.RaggedTensor


class Spans(NamedTuple):
    """`Tokens` as tasks point at them. Offsets leave out spaces, and are 0 for a token that has nothing else."""

    ids: tf.RaggedTensor
    starts: tf.RaggedTensor
    ends: tf.RaggedTensor
    begins_word: tf.RaggedTensor  # 1 or 0. Spaces and signs part words.


class AnyVocabulary(Hashable, Protocol):
    tokens: tuple[str, ...]  # In the order of their ids.
    special_ids: tuple[int, ...]  # Never masked, nor drawn as a random token.
    pad_id: int
    unk_id: int
    mask_id: int
    template: Template
    cased: bool

    @property
    def keeps_spaces(self) -> bool:
        """Whether a space before a text changes its ids."""

    @property
    def spellings(self) -> tuple[str, ...]:
        """Each token as it is shown in an answer."""

    @property
    def continues_word(self) -> np.ndarray:
        """For each id, whether its token goes on with the word before it."""

    @property
    def digest(self) -> str:
        """Of all that decides a text's ids."""

    def __len__(self) -> int: ...

    def save_tokens(self, path: Path) -> None:
        """Writes the one file that `--vocab` takes."""

    def save(self, folder: Path, max_length: int) -> None:
        """Writes what transformers loads."""


class AnyTokenizer(Protocol):
    """It adds no special tokens. Tensors of texts are UTF-8 strings of shape [texts]."""

    @property
    def vocabulary(self) -> AnyVocabulary: ...

    def ids(self, texts: Iterable[str]) -> list[list[int]]: ...

    def tokenize(self, texts: tf.Tensor) -> tf.RaggedTensor: ...

    def tokenize_with_offsets(self, texts: tf.Tensor) -> Tokens: ...

    def tokenize_with_spans(self, texts: tf.Tensor, signs_apart: bool = False) -> Spans:
        """With `signs_apart`, `(Paris),` has the tokens of `( Paris ) ,`."""

    def in_bulk(self) -> Callable[[tf.Tensor], tf.RaggedTensor]:
        """A `tokenize` for a corpus."""
