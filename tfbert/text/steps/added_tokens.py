"""Finds added tokens in the text, before it is split into words."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfbert.text.steps.flat import count_so_far, following, indices_of, iota, is_among, placed, previous, reached
from tfbert.text.steps.stream import ADDED_TOKEN, Stream
from tfbert.text.steps.trie import Trie
from tfbert.text.steps.unicode import character_set, is_whitespace


class AddedTokens:
    """From the left, each longest match becomes one mark.

    Args:
        entries: As in the `added_tokens` of a tokenizer.json, with `content` in the form in which it is to be found.
        trim: Whether a token's offsets leave out the spaces that it swallows.
    """

    def __init__(self, entries: Sequence[Mapping[str, Any]], trim: bool) -> None:
        self._trie, self._trim = Trie([entry["content"] for entry in entries]), trim
        self._column = {key: [entry[key] for entry in entries] for key in ("id", "single_word", "lstrip", "rstrip")}
        self._is_wordy = character_set("word_characters") if self._any("single_word") else None

    def _any(self, key: str) -> bool:
        return any(self._column[key])

    def __call__(self, stream: Stream) -> Stream:
        firsts, stops, numbers = self._matches(stream.points)
        lefts, rights = firsts, stops
        if self._any("lstrip") or self._any("rstrip"):
            lefts, rights = self._with_spaces(stream.points, firsts, stops, numbers)
        size = tf.size(stream.points)
        inside = count_so_far(is_among(lefts, size + 1)) > count_so_far(is_among(rights, size + 1))
        if not self._trim:
            starts, ends = tf.gather(stream.starts, lefts), tf.gather(stream.ends, rights - 1)
        else:
            starts, ends = tf.gather(stream.starts, firsts), tf.gather(stream.ends, stops - 1)
        marked = stream._replace(
            points=placed(ADDED_TOKEN + tf.gather(self._column["id"], numbers), firsts, stream.points),
            starts=placed(starts, firsts, stream.starts),
            ends=placed(ends, firsts, stream.ends),
        )
        return marked.only(marked.is_mark | ~inside[:-1])

    def _matches(self, points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        stops, numbers = self._trie.longest_matches(points)
        firsts = indices_of(numbers >= 0)
        stops, numbers = tf.gather(stops, firsts), tf.gather(numbers, firsts)
        chosen = reached(iota(firsts)[:1], tf.searchsorted(firsts, stops))
        if self._is_wordy:
            wordy = tf.pad(self._is_wordy(points), [[0, 1]])
            in_a_word = tf.gather(wordy, firsts - 1) | tf.gather(wordy, stops)
            chosen &= ~(in_a_word & tf.gather(self._column["single_word"], numbers))
        kept = indices_of(chosen)
        return tf.gather(firsts, kept), tf.gather(stops, kept), tf.gather(numbers, kept)

    def _with_spaces(
        self, points: tf.Tensor, firsts: tf.Tensor, stops: tf.Tensor, numbers: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Where each match begins and ends once it has swallowed the spaces beside it."""
        solid = tf.concat([indices_of(~is_whitespace(points)), [tf.size(points)]], 0)
        rights = tf.minimum(tf.gather(solid, tf.searchsorted(solid, stops)), following(firsts, tf.size(points)))
        rights = tf.where(tf.gather(self._column["rstrip"], numbers), rights, stops)
        lefts = tf.maximum(tf.gather(solid, tf.searchsorted(solid, firsts) - 1) + 1, previous(rights, 0))
        return tf.where(tf.gather(self._column["lstrip"], numbers), lefts, firsts), rights
