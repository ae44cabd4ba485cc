"""BERT's normalisation and splitting into words, in TensorFlow ops, keeping each character's origin."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbert.text import characters
from tfbert.text.steps.flat import indices_of, iota, row_ids
from tfbert.text.vocabulary import SPECIAL_TOKENS, Normalization

_SURROGATES = re.compile("[\ud800-\udfff]")


class Words(NamedTuple):
    """The words of a batch of texts, all in one run."""

    points: tf.RaggedTensor  # [words, (characters)]: normalised code points
    origins: tf.Tensor  # [characters]: where each of them stood in its text
    text_splits: tf.Tensor  # [texts + 1]: text i has words text_splits[i] to text_splits[i + 1]

    def strings(self) -> tf.Tensor:
        return tf.strings.unicode_encode(self.points, "UTF-8")


def valid_text(text: str) -> str:
    """A lone surrogate, which UTF-8 cannot hold, becomes one replacement character."""
    return _SURROGATES.sub("\ufffd", text)


def as_tensor(texts: Iterable[str]) -> tf.Tensor:
    return tf.constant(np.array([valid_text(text).encode() for text in texts], object), tf.string)


def split_words(texts: tf.Tensor, normalization: Normalization) -> Words:
    """Splits UTF-8 strings of shape [texts]. Invalid bytes are dropped, and special tokens stay whole."""
    table = characters.character_table(
        normalization.lowercase, normalization.strip_accents, normalization.split_chinese
    )
    # The added space keeps words and special tokens from running into the next text.
    decoded = tf.strings.unicode_decode(texts + " ", "UTF-8", errors="replace").with_row_splits_dtype(tf.int32)
    source = decoded.values
    rules = tf.gather(
        table.rules, tf.gather(table.blocks, source // characters.BLOCK) * characters.BLOCK + source % characters.BLOCK
    )
    special = _find_special_tokens(source)
    rules = tf.tensor_scatter_nd_update(rules, special.values[:, None], tf.zeros_like(special.values))  # Keep as is.

    # Each source character gives zero or more characters; `parent` leads from these back to it.
    counts = tf.gather(table.counts, rules)
    ends = tf.cumsum(counts)
    parent = row_ids(ends)
    outputs = tf.gather(table.outputs, tf.gather(tf.gather(table.starts, rules) - ends + counts, parent) + iota(parent))
    points, kinds = outputs // characters.KINDS, outputs % characters.KINDS
    points = tf.where(points == 0, tf.gather(source, parent), points)

    previous = tf.pad(kinds, [[1, 0]], constant_values=characters.SPACE)[:-1]
    begins = (kinds != characters.LETTER) | (previous != characters.LETTER)
    first = tf.gather(ends, tf.gather(special.values, special.row_starts())) - 1
    edges = tf.concat([first, first + special.row_lengths()], 0)
    begins = tf.tensor_scatter_nd_update(begins, edges[:, None], tf.ones_like(edges, tf.bool))

    kept = indices_of(kinds != characters.SPACE)
    parent = tf.gather(parent, kept)
    word_starts = indices_of(tf.gather(begins, kept))
    text_starts = tf.gather(decoded.row_starts(), row_ids(decoded.row_limits()))
    return Words(
        points=tf.RaggedTensor.from_row_starts(tf.gather(points, kept), word_starts, validate=False),
        origins=parent - tf.gather(text_starts, parent),
        text_splits=tf.searchsorted(tf.gather(parent, word_starts), decoded.row_splits),
    )


def _find_special_tokens(source: tf.Tensor) -> tf.RaggedTensor:
    """The indices of each `[MASK]`, `[SEP]` and so on, which are matched before any normalisation."""
    lengths = np.array([len(token) for token in SPECIAL_TOKENS], np.int32)
    patterns = np.array([[*map(ord, token.ljust(lengths.max(), "\0"))] for token in SPECIAL_TOKENS], np.int32)
    brackets = indices_of(source == ord("["))
    windows = tf.gather(source, tf.minimum(brackets[:, None] + tf.range(patterns.shape[1]), tf.size(source) - 1))
    matches = tf.where(tf.reduce_all((windows[:, None] == patterns) | (patterns == 0), axis=-1))
    starts = tf.gather(brackets, matches[:, 0])
    return tf.ragged.range(starts, starts + tf.gather(lengths, matches[:, 1]), row_splits_dtype=tf.int32)
