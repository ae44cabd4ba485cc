"""BERT's tokenizer in TensorFlow ops: the same code prepares training data and runs inside a graph."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
import tensorflow_text  # Never later: loading its ops while another thread runs TensorFlow can crash the process.

from tfbert.text.json_tokenizer import JsonTokenizer
from tfbert.text.json_vocabulary import JsonVocabulary
from tfbert.text.protocols import TEXTS, Spans, Tokens
from tfbert.text.steps.flat import following, is_among
from tfbert.text.steps.unicode import utf8_widths
from tfbert.text.steps.wordpiece import WordPiece
from tfbert.text.vocabulary import CONTINUATION, UNK, Vocabulary
from tfbert.text.words import Words, as_tensor, split_words

MAX_WORD_CHARACTERS = 100
# Gives the ids [words, (pieces)], and if asked for them, the pieces' first characters among those of all words.
_Lookup = Callable[[Words, bool], tuple[tf.RaggedTensor, tf.Tensor | None]]


class Tokenizer(tf.Module):
    """Gives the ids and offsets of transformers' BertTokenizer, without [CLS] and [SEP].

    A `portable` one gives the same more slowly, and its graphs need no tensorflow-text. One op of that library in a
    SavedModel keeps `saved_model_cli` from running any signature.
    """

    def __new__(cls, vocabulary: object = None, *_: object, **__: object) -> Any:
        """A folder's vocabulary may be a tokenizer.json, whose tokenizer has the same methods."""
        return _json_tokenizer(vocabulary) if isinstance(vocabulary, JsonVocabulary) else super().__new__(cls)

    def __init__(self, vocabulary: Vocabulary, portable: bool = False) -> None:
        super().__init__(name="tokenizer")
        self.vocabulary = vocabulary
        # WordPiece refuses empty and repeated tokens. No word holds a space, so their stand-ins never match.
        distinct = [
            token if token and vocabulary.ids[token] == index else f"unused {index}"
            for index, token in enumerate(vocabulary.tokens)
        ]
        self._wordpiece = _portable_wordpiece(distinct) if portable else _fast_wordpiece(distinct)

    def __call__(self, texts: Iterable[str]) -> Tokens:
        """Tokenizes Python strings."""
        return self.tokenize_with_offsets(as_tensor(texts))

    def ids(self, texts: Iterable[str]) -> list[list[int]]:
        return self.tokenize(as_tensor(texts)).to_list()

    @tf.function(input_signature=TEXTS, autograph=False)
    def tokenize(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Ids of shape [texts, (tokens)] for UTF-8 strings of shape [texts]."""
        words = split_words(texts, self.vocabulary.normalization)
        ids, _ = self._wordpiece(words, False)
        return _by_text(ids.values, ids, words)

    def in_bulk(self) -> Callable[[tf.Tensor], tf.RaggedTensor]:
        """A `tokenize` for much text at once. No token spans a space, so it works out each distinct stretch once."""

        def tokenize(texts: tf.Tensor) -> tf.RaggedTensor:
            stretches = tf.strings.split(texts, " ")
            distinct, places = tf.unique(stretches.values)
            ids = tf.gather(self.tokenize(distinct), places)
            return tf.RaggedTensor.from_row_splits(ids.values, tf.gather(ids.row_splits, stretches.row_splits))

        return tf.function(tokenize, input_signature=TEXTS, autograph=False).get_concrete_function()

    @tf.function(input_signature=TEXTS, autograph=False)
    def tokenize_with_offsets(self, texts: tf.Tensor) -> Tokens:
        words = split_words(texts, self.vocabulary.normalization)
        ids, firsts = self._wordpiece(words, True)
        lasts = following(firsts, tf.size(words.origins)) - 1  # Pieces leave no gaps.
        return Tokens(
            _by_text(ids.values, ids, words),
            _by_text(tf.gather(words.origins, firsts), ids, words),
            _by_text(tf.gather(words.origins, lasts) + 1, ids, words),
        )

    def tokenize_with_spans(self, texts: tf.Tensor, signs_apart: bool = False) -> Spans:
        """To this tokenizer, signs always stand apart."""
        ids, starts, ends = self.tokenize_with_offsets(texts)
        opens_text = is_among(tf.cast(ids.row_starts(), tf.int32), tf.size(ids.values) + 1)[:-1]
        begins_word = opens_text | ~tf.gather(self.vocabulary.continues_word, ids.values)
        return Spans(ids, starts, ends, ids.with_values(tf.cast(begins_word, tf.int32)))


_json_tokenizer = functools.lru_cache(4)(JsonTokenizer)


def _portable_wordpiece(tokens: list[str]) -> _Lookup:
    with tf.init_scope():
        wordpiece = WordPiece(tokens, tokens.index(UNK), CONTINUATION, MAX_WORD_CHARACTERS)

    def look_up(words: Words, with_firsts: bool) -> tuple[tf.RaggedTensor, tf.Tensor]:
        ids, firsts = wordpiece(words.points.values, words.points.row_lengths())
        splits = tf.searchsorted(firsts, words.points.row_splits, out_type=tf.int64)
        return tf.RaggedTensor.from_row_splits(ids, splits, validate=False), firsts

    return look_up


def _fast_wordpiece(tokens: list[str]) -> _Lookup:
    wordpiece = tensorflow_text.FastWordpieceTokenizer(
        vocab=tokens,
        suffix_indicator=CONTINUATION,
        max_bytes_per_word=4 * MAX_WORD_CHARACTERS,
        token_out_type=tf.int32,
        unknown_token=UNK,
        no_pretokenization=True,
    )

    def look_up(words: Words, with_firsts: bool) -> tuple[tf.RaggedTensor, tf.Tensor | None]:
        # BERT's limit counts characters, and this op counts bytes.
        strings = tf.where(words.points.row_lengths() > MAX_WORD_CHARACTERS, UNK, words.strings())
        ids, byte_starts, _ = wordpiece.tokenize_with_offsets(strings)
        if not with_firsts:
            return ids, None
        bytes_before = tf.cumsum(utf8_widths(words.points.values), exclusive=True)
        word_bytes = tf.gather(bytes_before, tf.gather(words.points.row_starts(), ids.value_rowids()))
        return ids, tf.searchsorted(bytes_before, word_bytes + tf.cast(byte_starts.values, tf.int32))

    return look_up


def _by_text(values: tf.Tensor, pieces: tf.RaggedTensor, words: Words) -> tf.RaggedTensor:
    return tf.RaggedTensor.from_row_splits(values, tf.gather(pieces.row_splits, words.text_splits), validate=False)
