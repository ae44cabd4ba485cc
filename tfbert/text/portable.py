"""WordPiece's lookup in TensorFlow's own ops, for graphs that must load where tensorflow-text has not been imported.

`saved_model_cli` is such a place: one op of tensorflow-text in a SavedModel keeps it from running any signature.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfbert.text.vocabulary import CONTINUATION, UNK
from tfbert.text.words import indices_of


class PortableWordpiece:
    """Gives what tensorflow-text's FastWordpieceTokenizer gives, more slowly.

    The vocabulary is constants in the order of their hashes, so there is no table that a loader could leave empty.
    """

    def __init__(self, tokens: Sequence[str]) -> None:
        self._tokens, self._unknown = np.array([token.encode() for token in tokens], object), tokens.index(UNK)
        hashes = _hash(tf.constant(self._tokens)).numpy()
        self._ids = np.argsort(hashes).astype(np.int32)
        self._hashes, self._longest = hashes[self._ids], max(map(len, self._tokens))

    def tokenize_with_offsets(self, words: tf.Tensor) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        """Ids and first bytes, each [words, (pieces)]. A word that cannot be covered is one [UNK]."""
        lengths = tf.strings.length(words)
        places = tf.ragged.range(lengths, row_splits_dtype=tf.int32)  # Of each byte in its word.
        word_starts = places.row_starts()

        def next_pieces(left: tf.Tensor, done: tf.Tensor, ids: tf.Tensor, failed: tf.Tensor) -> tuple[tf.Tensor, ...]:
            """Takes the longest known piece off each word that is `left`, after its first `done` bytes."""
            sizes = tf.ragged.range(1, tf.minimum(tf.gather(lengths, left) - done, self._longest) + 1)
            owners = sizes.value_rowids()
            starts = tf.gather(done, owners)
            pieces = tf.strings.substr(tf.gather(words, tf.gather(left, owners)), starts, sizes.values)
            found = self._look_up(tf.where(starts > 0, CONTINUATION, "") + pieces)
            best = tf.math.segment_max(tf.where(found >= 0, tf.range(tf.size(found)), -1), owners)
            known, best = best >= 0, tf.maximum(best, 0)
            ids = tf.tensor_scatter_nd_update(
                ids, (tf.gather(word_starts, left) + done)[:, None], tf.gather(found, best)
            )
            failed = tf.tensor_scatter_nd_update(failed, left[:, None], ~known)
            done += tf.gather(sizes.values, best)
            going_on = indices_of(known & (done < tf.gather(lengths, left)))
            return tf.gather(left, going_on), tf.gather(done, going_on), ids, failed

        start = (tf.range(tf.size(words)), 0 * lengths, 0 * places.values - 1, lengths < 0)
        *_, ids, failed = tf.while_loop(
            lambda left, *_: tf.size(left) > 0, next_pieces, start, shape_invariants=(tf.TensorShape([None]),) * 4
        )
        ids = tf.where(tf.gather(failed, places.value_rowids()), tf.where(places.values == 0, self._unknown, -1), ids)
        firsts = indices_of(ids >= 0)
        splits = tf.searchsorted(firsts, places.row_splits, out_type=tf.int64)
        return (
            tf.RaggedTensor.from_row_splits(tf.gather(ids, firsts), splits, validate=False),
            tf.RaggedTensor.from_row_splits(tf.gather(places.values, firsts), splits, validate=False),
        )

    def _look_up(self, pieces: tf.Tensor) -> tf.Tensor:
        """-1 for a piece that is not in the vocabulary."""
        ids = tf.gather(self._ids, tf.minimum(tf.searchsorted(self._hashes, _hash(pieces)), len(self._ids) - 1))
        return tf.where(tf.gather(self._tokens, ids) == pieces, ids, -1)


def _hash(strings: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(strings, 2**62)  # The same on every platform and in every release.
