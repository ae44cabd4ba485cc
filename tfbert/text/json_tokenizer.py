"""Any supported tokenizer.json, in TensorFlow's own ops."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfbert.text.byte_tokens import SPACE_TOKEN
from tfbert.text.json_format import parts_of
from tfbert.text.json_vocabulary import JsonVocabulary
from tfbert.text.library import normalized
from tfbert.text.protocols import TEXTS, Spans, Tokens
from tfbert.text.spans import find_spans
from tfbert.text.steps import pre_tokenizers
from tfbert.text.steps.added_tokens import AddedTokens
from tfbert.text.steps.bpe import BytePairs
from tfbert.text.steps.flat import count_so_far, following, indices_of, iota, placed, spread
from tfbert.text.steps.normalizers import EachCharacter, NormalForm
from tfbert.text.steps.precompiled import Precompiled
from tfbert.text.steps.stream import ADDED_TOKEN, TEXT_START, Stream
from tfbert.text.steps.unigram import Unigram
from tfbert.text.steps.wordpiece import WordPiece
from tfbert.text.words import as_tensor

Step = Callable[[Stream], Stream]
Model = Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


class JsonTokenizer:
    """Gives the ids and offsets of the `tokenizers` library, without the special tokens around a text."""

    def __init__(self, vocabulary: JsonVocabulary) -> None:
        self.vocabulary = vocabulary
        traced = tf.function(input_signature=TEXTS, autograph=False)
        self._graph = traced(lambda texts: self._tokenize(texts, signs_apart=False))
        self._graph_with_signs_apart = traced(lambda texts: self._tokenize(texts, signs_apart=True))

    def __call__(self, texts: Iterable[str]) -> Tokens:
        return self.tokenize_with_offsets(as_tensor(texts))

    def ids(self, texts: Iterable[str]) -> list[list[int]]:
        return self.tokenize(as_tensor(texts)).to_list()

    def tokenize(self, texts: tf.Tensor) -> tf.RaggedTensor:
        return self._graph(texts)[0].ids

    def tokenize_with_offsets(self, texts: tf.Tensor) -> Tokens:
        return self._graph(texts)[0]

    def tokenize_with_spans(self, texts: tf.Tensor, signs_apart: bool = False) -> Spans:
        return (self._graph_with_signs_apart if signs_apart else self._graph)(texts)[1]

    def in_bulk(self) -> Callable[[tf.Tensor], tf.RaggedTensor]:
        """The library, which is faster, wherever all its versions give the graph's ids."""
        if not self.vocabulary.library.can_split:
            graph = self._graph.get_concrete_function()
            return lambda texts: graph(texts)[0].ids

        def tokenize(texts: tf.Tensor) -> tf.RaggedTensor:
            found = self.vocabulary.library.ids([*map(bytes.decode, texts.numpy())])
            ids = np.fromiter(itertools.chain.from_iterable(found), np.int32)
            return tf.RaggedTensor.from_row_lengths(ids, [*map(len, found)], validate=False)

        return tokenize

    @functools.cached_property
    def _parts(self) -> tuple[list[Step], list[Step], Model, "_Trimming"]:
        vocabulary = self.vocabulary
        with tf.init_scope(), tf.device("CPU:0"):  # The tables outlast whichever graph first asks for them.
            splitters = [*map(_pre_tokenizer, parts_of(vocabulary.content["pre_tokenizer"]))]
            return [*_before_splitting(vocabulary)], splitters, _model(vocabulary), _Trimming(vocabulary)

    def _tokenize(self, texts: tf.Tensor, signs_apart: bool) -> tuple[Tokens, Spans]:
        normalizers, splitters, model, trim = self._parts
        source = stream = Stream.decode(texts)
        for step in [*normalizers, *[pre_tokenizers.set_signs_apart] * signs_apart, *splitters]:
            stream = step(stream)
        ids, starts, ends = _pieces(stream, model)
        is_token = ids >= 0  # Each text's mark is a piece too, so far.
        splits = tf.concat([indices_of(~is_token), [tf.size(ids)]], 0) - tf.range(tf.size(texts) + 1)
        origins = tf.gather(indices_of(source.points == TEXT_START) + 1, count_so_far(~is_token) - 1)
        kept = indices_of(is_token)
        ids, starts, ends, origins = (tf.gather(values, kept) for values in (ids, starts, ends, origins))
        by_text = functools.partial(tf.RaggedTensor.from_row_splits, row_splits=splits, validate=False)
        offsets, spans = trim(ids, starts - origins, ends - origins), find_spans(source, starts, ends, origins)
        return Tokens(*map(by_text, (ids, *offsets))), Spans(*map(by_text, (ids, *spans)))


def _before_splitting(vocabulary: JsonVocabulary) -> Iterator[Step]:
    content = vocabulary.content
    if raw := [entry for entry in content["added_tokens"] if not entry["normalized"]]:
        yield AddedTokens(raw, vocabulary.trims_offsets)
    yield from (_normalizer(**part) for part in parts_of(content["normalizer"]))
    others = [entry for entry in content["added_tokens"] if entry["normalized"]]
    texts = normalized(content, [entry["content"] for entry in others])
    if others := [entry | {"content": text} for entry, text in zip(others, texts, strict=True) if text]:
        yield AddedTokens(others, vocabulary.trims_offsets)


@functools.lru_cache(4)
def _normalizer(**settings: Any) -> Step:
    kind = settings["type"]
    if kind == "Precompiled":
        return Precompiled(settings["precompiled_charsmap"])
    if kind.startswith("NF"):
        return NormalForm(kind)
    return EachCharacter(settings)


def _pre_tokenizer(part: Mapping[str, Any]) -> Step:
    if part["type"] == "ByteLevel":
        return pre_tokenizers.ByteLevel(part["add_prefix_space"])
    if part["type"] == "Metaspace":
        return lambda stream: pre_tokenizers.split_at_metaspace(stream, part["replacement"], part["prepend_scheme"])
    return {
        "BertPreTokenizer": pre_tokenizers.split_as_bert,
        "Whitespace": pre_tokenizers.split_words_from_signs,
        "WhitespaceSplit": pre_tokenizers.split_at_whitespace,
    }[part["type"]]


def _model(vocabulary: JsonVocabulary) -> Model:
    model = vocabulary.content["model"]
    if model["type"] == "Unigram":
        return Unigram(vocabulary.scored, model["unk_id"])
    ids = model["vocab"]
    if model["type"] == "BPE":
        return BytePairs(ids, model["merges"], ids.get(model["unk_token"], vocabulary.unk_id))
    tokens = [token if ids.get(token) == index else "" for index, token in enumerate(vocabulary.tokens)]
    return WordPiece(
        tokens, ids[model["unk_token"]], model["continuing_subword_prefix"], model["max_input_chars_per_word"]
    )


def _pieces(stream: Stream, model: Model) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Ids, starts and ends. The id of a text's mark is -1."""
    places = indices_of(~stream.is_mark)
    ids, firsts = _each_word_once(stream.words(), model)
    ids = placed(ids, tf.gather(places, firsts), tf.where(stream.is_mark, stream.points - ADDED_TOKEN, -2))
    firsts = indices_of(ids > -2)
    lasts = following(firsts, tf.size(ids)) - 1  # Pieces leave no gaps.
    return tf.gather(ids, firsts), tf.gather(stream.starts, firsts), tf.gather(stream.ends, lasts)


def _each_word_once(words: tf.RaggedTensor, model: Model) -> tuple[tf.Tensor, tf.Tensor]:
    distinct, which = tf.unique(tf.strings.unicode_encode(words, "UTF-8"))
    examples = tf.math.unsorted_segment_min(iota(which), which, tf.size(distinct))
    word_starts, lengths = words.row_starts(), tf.gather(words.row_lengths(), examples)
    owners, places = spread(lengths)
    ids, firsts = model(tf.gather(words.values, tf.gather(tf.gather(word_starts, examples), owners) + places), lengths)
    first_pieces = indices_of(tf.gather(places, firsts) == 0)
    owners, numbers = spread(tf.gather(following(first_pieces, tf.size(ids)) - first_pieces, which))
    pieces = tf.gather(tf.gather(first_pieces, which), owners) + numbers
    return tf.gather(ids, pieces), tf.gather(word_starts, owners) + tf.gather(places, tf.gather(firsts, pieces))


class _Trimming:
    """Takes the spaces of a token out of its offsets, where the post-processor asks for that."""

    def __init__(self, vocabulary: JsonVocabulary) -> None:
        self._is_on = vocabulary.trims_offsets
        processors = parts_of(vocabulary.content["post_processor"])
        self._keeps_prefix = any(part.get("trim_offsets") and part["add_prefix_space"] for part in processors)
        spaced = [token.replace(SPACE_TOKEN, " ") for token in vocabulary.tokens] if self._is_on else []
        self._leading = tf.constant([len(token) - len(token.lstrip()) for token in spaced])
        self._trailing = tf.constant([len(token) - len(token.rstrip()) for token in spaced])

    def __call__(self, ids: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if not self._is_on:
            return starts, ends
        leading, trailing = tf.gather(self._leading, ids), tf.gather(self._trailing, ids)
        if self._keeps_prefix:
            leading = tf.where((starts == 0) & (leading == 1), 0, leading)
        starts = tf.minimum(starts + leading, ends)
        return starts, tf.where(ends >= trailing, tf.maximum(ends - trailing, starts), ends)
