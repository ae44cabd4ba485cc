"""BERT's tokenizer in TensorFlow ops: the same code prepares training data and runs inside a graph."""

from collections.abc import Callable, Iterable

import tensorflow as tf
import tensorflow_text

from tfbert.text.portable import PortableWordpiece
from tfbert.text.protocols import Tokens
from tfbert.text.vocabulary import CONTINUATION, UNK, Vocabulary
from tfbert.text.words import Words, as_tensor, split_words

MAX_WORD_CHARACTERS = 100
_TEXTS = [tf.TensorSpec([None], tf.string)]


class Tokenizer(tf.Module):
    """Gives the ids and offsets of transformers' BertTokenizer, without [CLS] and [SEP].

    A `portable` one gives the same more slowly, and its graphs need no tensorflow-text.
    """

    def __init__(self, vocabulary: Vocabulary, portable: bool = False) -> None:
        super().__init__(name="tokenizer")
        self.vocabulary = vocabulary
        # WordPiece refuses empty and repeated tokens. No word holds a space, so their stand-ins never match.
        distinct = [
            token if token and vocabulary.ids[token] == index else f"unused {index}"
            for index, token in enumerate(vocabulary.tokens)
        ]
        self._wordpiece = PortableWordpiece(distinct) if portable else _fast_wordpiece(distinct)

    def __call__(self, texts: Iterable[str]) -> Tokens:
        """Tokenizes Python strings."""
        return self.tokenize_with_offsets(as_tensor(texts))

    def ids(self, texts: Iterable[str]) -> list[list[int]]:
        return self.tokenize(as_tensor(texts)).to_list()

    @tf.function(input_signature=_TEXTS, autograph=False)
    def tokenize(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Ids of shape [texts, (tokens)] for UTF-8 strings of shape [texts]."""
        words = split_words(texts, self.vocabulary.normalization)
        ids, _ = self._pieces(words)
        return _by_text(ids.values, ids, words)

    def in_bulk(self) -> Callable[[tf.Tensor], tf.RaggedTensor]:
        """A `tokenize` for much text at once. No token spans a space, so it works out each distinct stretch once."""

        def tokenize(texts: tf.Tensor) -> tf.RaggedTensor:
            stretches = tf.strings.split(texts, " ")
            distinct, places = tf.unique(stretches.values)
            ids = tf.gather(self.tokenize(distinct), places)
            return tf.RaggedTensor.from_row_splits(ids.values, tf.gather(ids.row_splits, stretches.row_splits))

        return tf.function(tokenize, input_signature=_TEXTS, autograph=False).get_concrete_function()

    @tf.function(input_signature=_TEXTS, autograph=False)
    def tokenize_with_offsets(self, texts: tf.Tensor) -> Tokens:
        words = split_words(texts, self.vocabulary.normalization)
        ids, byte_starts = self._pieces(words)

        # WordPiece counts bytes within a word. Go from there to normalised characters, and then to the text's.
        points = words.points.values
        widths = 1 + tf.add_n([tf.cast(points >= limit, tf.int32) for limit in (0x80, 0x800, 0x10000)])
        bytes_before = tf.cumsum(widths, exclusive=True)
        word_bytes = tf.gather(bytes_before, tf.gather(words.points.row_starts(), ids.value_rowids()))
        first = tf.searchsorted(bytes_before, word_bytes + tf.cast(byte_starts.values, tf.int32))
        # Pieces leave no gaps, so each ends where the next begins.
        last = tf.concat([first, [tf.size(points)]], 0)[1:] - 1
        return Tokens(
            _by_text(ids.values, ids, words),
            _by_text(tf.gather(words.origins, first), ids, words),
            _by_text(tf.gather(words.origins, last) + 1, ids, words),
        )

    def _pieces(self, words: Words) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        """Ids and first bytes, each [words, (pieces)]."""
        # BERT's limit counts characters, WordPiece's own counts bytes.
        strings = tf.where(words.points.row_lengths() > MAX_WORD_CHARACTERS, UNK, words.strings())
        ids, byte_starts, *_ = self._wordpiece.tokenize_with_offsets(strings)
        return ids, byte_starts


def _fast_wordpiece(tokens: list[str]) -> tensorflow_text.FastWordpieceTokenizer:
    return tensorflow_text.FastWordpieceTokenizer(
        vocab=tokens,
        suffix_indicator=CONTINUATION,
        max_bytes_per_word=4 * MAX_WORD_CHARACTERS,
        token_out_type=tf.int32,
        unknown_token=UNK,
        no_pretokenization=True,
    )


def _by_text(values: tf.Tensor, pieces: tf.RaggedTensor, words: Words) -> tf.RaggedTensor:
    return tf.RaggedTensor.from_row_splits(values, tf.gather(pieces.row_splits, words.text_splits), validate=False)
