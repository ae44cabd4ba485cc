"""The tokenizer, in TensorFlow ops: the same steps prepare training data and run inside a SavedModel."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbert.text.characters import BYTE_TOKENS, SPACE
from tfbert.text.steps import subwords
from tfbert.text.steps.flat import (
    ADDED_TOKEN,
    TEXT_START,
    Step,
    Stream,
    count_at,
    count_so_far,
    following,
    gather_each,
    indices_of,
    placed,
    previous,
)
from tfbert.text.steps.normalizers import normalizer
from tfbert.text.steps.pre_tokenizers import AddedTokens, pre_tokenizer, set_signs_apart
from tfbert.text.steps.tables import is_solitary, is_whitespace
from tfbert.text.tokenizer_json import CONTINUATION, TokenizerJson
from tfbert.text.vocabulary import Vocabulary

_SURROGATES = re.compile("[\ud800-\udfff]")
_NOT_UTF8 = b"\xff"
_WORDS_IN_A_ROW = 200
traced_for_texts = tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)


class Tokens(NamedTuple):
    """The tokens of texts, each field [texts, (tokens)]. Offsets count the characters of a text as it was given."""

    ids: tf.RaggedTensor
    starts: tf.RaggedTensor
    ends: tf.RaggedTensor


class Spans(NamedTuple):
    """`Tokens` as tasks point at them. Offsets leave out spaces, and are 0 for a token that has nothing else."""

    ids: tf.RaggedTensor
    starts: tf.RaggedTensor
    ends: tf.RaggedTensor
    begins_word: tf.RaggedTensor  # 1 or 0. Spaces and signs part words.


def as_tensor(texts: Iterable[str]) -> tf.Tensor:
    """The texts as UTF-8 strings [texts]. A lone surrogate, which UTF-8 cannot hold, becomes U+FFFD."""
    valid = (text if text.isascii() else _SURROGATES.sub("\ufffd", text) for text in texts)
    return tf.constant(np.array([text.encode() for text in valid], object), tf.string)


class Tokenizer(tf.Module):
    """Gives the ids and offsets that transformers gives, without the special tokens around a text.

    Args:
        vocabulary: Tokenizers of equal vocabularies share their tables and graphs, so making another is cheap.
        portable: Whether to do without tensorflow-text, whose op speeds up WordPiece. One op of that library in a
            SavedModel keeps `saved_model_cli` from running any signature.

    Attributes:
        tokenize: A `tf.function` from UTF-8 strings [texts] to ids [texts, (tokens)].
    """

    def __init__(self, vocabulary: Vocabulary, portable: bool = False) -> None:
        super().__init__(name="tokenizer")
        self.vocabulary = vocabulary
        self._graphs = _shared_graphs(vocabulary, portable or vocabulary.json.model["type"] != "WordPiece")
        self.tokenize = self._graphs.ids

    def __call__(self, texts: Iterable[str]) -> Tokens:
        return self.tokenize_with_offsets(as_tensor(texts))

    def ids(self, texts: Iterable[str]) -> list[list[int]]:
        return self.tokenize(as_tensor(texts)).to_list()

    def tokenize_with_offsets(self, texts: tf.Tensor) -> Tokens:
        tokens = self._graphs.tokens(texts)
        return self._graphs.trim(tokens) if self.vocabulary.json.trims_offsets else tokens

    def tokenize_with_spans(self, texts: tf.Tensor, signs_apart: bool = False) -> Spans:
        """With `signs_apart`, `(Paris),` has the tokens of `( Paris ) ,`."""
        if not self.vocabulary.is_berts_own:
            graph = self._graphs.tokens_with_signs_apart if signs_apart else self._graphs.tokens
            return _find_spans(texts, graph(texts))
        # BERT's tokens hold no spaces, its signs always stand apart, and its pieces show which go on with a word.
        ids, starts, ends = self._graphs.tokens(texts)
        opens_text = count_at(ids.row_starts(), tf.size(ids.values) + 1)[:-1] > 0
        begins_word = opens_text | ~tf.gather(self.vocabulary.continues_word, ids.values)
        return Spans(ids, starts, ends, ids.with_values(tf.cast(begins_word, tf.int32)))

    def in_bulk(self) -> Callable[[tf.Tensor], tf.RaggedTensor]:
        """A `tokenize` for a corpus, which several threads may call at once."""
        by_stretches = self.vocabulary.is_berts_own or self.vocabulary.json.parts_words_at_spaces
        if self.vocabulary.json.library_splits_alike:
            return self._by_stretches if by_stretches else self._by_library
        graph = self._graphs.ids_of_stretches if by_stretches else self._graphs.ids
        return graph.get_concrete_function()

    def _by_library(self, texts: tf.Tensor) -> tf.RaggedTensor:
        rows = self.vocabulary.json.ids([text.decode() for text in texts.numpy()])
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        return tf.RaggedTensor.from_row_lengths(ids, [len(row) for row in rows], validate=False)

    def _by_stretches(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """For byte-level BPE. A stretch keeps the space before it. A text with other white space stays whole."""
        marked = [
            text.replace(b" ", _NOT_UTF8 + b" ") if b"  " not in text and text.decode().isprintable() else text
            for text in texts.numpy()
        ]
        return _each_stretch_once(self._in_rows, _NOT_UTF8, tf.constant(np.array(marked, object), tf.string))

    def _in_rows(self, stretches: tf.Tensor) -> tf.RaggedTensor:
        """The library is twice as fast on words in a row. They are parted again at the tokens with their spaces."""
        is_word = tf.strings.regex_full_match(stretches, " [!-~]+").numpy()
        words = stretches[is_word].numpy()
        rows = [b"".join(words[start : start + _WORDS_IN_A_ROW]) for start in range(0, len(words), _WORDS_IN_A_ROW)]
        ids = self._by_library(tf.constant(rows, tf.string)).values
        starts = np.flatnonzero(self._graphs.spaces[ids.numpy(), 0])
        added = [entry["id"] for entry in self.vocabulary.json.content["added_tokens"]]
        if len(starts) != len(words) or np.isin(ids, added).any():  # Such a token may swallow a space, or bring one.
            return self._by_library(stretches)
        found = tf.concat([self._by_library(stretches[~is_word]), tf.RaggedTensor.from_row_starts(ids, starts)], 0)
        return tf.gather(found, np.argsort(np.argsort(is_word, kind="stable")))


def _each_stretch_once(
    tokenize: Callable[[tf.Tensor], tf.RaggedTensor], mark: bytes, texts: tf.Tensor
) -> tf.RaggedTensor:
    """Where no token spans a mark, each distinct stretch between marks needs working out only once."""
    stretches = tf.strings.split(texts, mark)
    distinct, places = tf.unique(stretches.values)
    ids = tf.gather(tokenize(distinct), places)
    return tf.RaggedTensor.from_row_splits(ids.values, tf.gather(ids.row_splits, stretches.row_splits))


def steps_to_words(json: TokenizerJson, signs_apart: bool = False) -> list[Step]:
    """The steps that turn a decoded stream into the words and marks that the model is given."""
    added = json.content["added_tokens"]
    raw = [entry for entry in added if not entry["normalized"]]
    others = [entry for entry in added if entry["normalized"]]
    forms = json.normalize([entry["content"] for entry in others])
    normalized = [entry | {"content": form} for entry, form in zip(others, forms, strict=True) if form]

    steps: list[Step] = [AddedTokens(raw, json.trims_offsets)] if raw else []
    steps += [normalizer(**settings) for settings in json.parts("normalizer")]
    if normalized:
        steps.append(AddedTokens(normalized, json.trims_offsets))
    if signs_apart:
        steps.append(set_signs_apart)
    return steps + [pre_tokenizer(settings) for settings in json.parts("pre_tokenizer")]


class _Graphs:
    """A vocabulary's `tf.function`s. Each is traced, and its tables are made, when it is first called."""

    def __init__(self, vocabulary: Vocabulary, portable: bool) -> None:
        self._vocabulary = vocabulary
        self._portable = portable
        self.tokens = traced_for_texts(lambda texts: self._tokenize(texts, signs_apart=False))
        self.tokens_with_signs_apart = traced_for_texts(lambda texts: self._tokenize(texts, signs_apart=True))
        self.ids = traced_for_texts(lambda texts: self.tokens(texts).ids)
        self.ids_of_stretches = traced_for_texts(lambda texts: _each_stretch_once(self.ids, b" ", texts))
        self._steps = functools.cache(functools.partial(steps_to_words, vocabulary.json))

    @functools.cached_property
    def _model(self) -> subwords.Model:
        json = self._vocabulary.json
        model: subwords.Model
        if json.model["type"] == "Unigram":
            model = subwords.Unigram(json.scored, json.model["unk_id"])
        elif json.model["type"] == "BPE":
            unknown = json.model["vocab"].get(json.model["unk_token"], self._vocabulary.unk_id)
            model = subwords.BytePairs(json.model["vocab"], json.model["merges"], unknown)
        elif self._portable or not _suits_fast_wordpiece(json):
            model = subwords.WordPiece(json.model)
        else:
            return subwords.FastWordPiece(json.model)
        return functools.partial(subwords.each_word_once, model)

    def _tokenize(self, texts: tf.Tensor, signs_apart: bool) -> Tokens:
        with tf.init_scope(), tf.device("CPU:0"):  # The tables outlast whichever graph first asks for them.
            steps = self._steps(signs_apart)
            model = self._model
        stream = Stream.decode(texts)
        for step in steps:
            stream = step(stream)
        words, places = stream.words()
        ids, firsts = model(words.values, words.row_lengths())

        # Each mark is a piece too: an added token with its id, and a text's start with -1. Other places get -2.
        ids = placed(ids, tf.gather(places, firsts), tf.maximum(stream.points - ADDED_TOKEN, -2))
        firsts = indices_of(ids > -2)
        lasts = following(firsts, tf.size(ids)) - 1  # Pieces leave no gaps.
        return _by_text(tf.gather(ids, firsts), tf.gather(stream.starts, firsts), tf.gather(stream.ends, lasts))

    @functools.cached_property
    def spaces(self) -> np.ndarray:
        """[ids, 2]: how many spaces each token begins with, and ends with."""
        tokens = [token.replace(BYTE_TOKENS[SPACE], " ") for token in self._vocabulary.tokens]
        return np.array(
            [[len(token) - len(token.lstrip()), len(token) - len(token.rstrip())] for token in tokens], "i4"
        )

    def trim(self, tokens: Tokens) -> Tokens:
        """Takes each token's spaces out of its offsets, as RoBERTa's post-processor does."""
        ids, starts, ends = (field.values for field in tokens)
        leading, trailing = tf.unstack(tf.gather(self.spaces, ids), axis=1)
        processors = self._vocabulary.json.parts("post_processor")
        if any(part.get("trim_offsets") and part["add_prefix_space"] for part in processors):
            leading = tf.where((starts == 0) & (leading == 1), 0, leading)
        starts = tf.minimum(starts + leading, ends)
        ends = tf.where(ends >= trailing, tf.maximum(ends - trailing, starts), ends)
        return Tokens(tokens.ids, tokens.ids.with_values(starts), tokens.ids.with_values(ends))


_shared_graphs = functools.lru_cache(4)(_Graphs)  # Tracing takes longer than tokenizing a small file.


def _suits_fast_wordpiece(json: TokenizerJson) -> bool:
    return (
        [part["type"] for part in json.parts("pre_tokenizer")] == ["BertPreTokenizer"]
        and json.model["continuing_subword_prefix"] == CONTINUATION
        and all(len(token.encode()) <= subwords.FastWordPiece.LONGEST_TOKEN for token in json.model["vocab"])
    )


def _by_text(ids: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> Tokens:
    """Splits a stream's pieces at those that start a text, and counts their offsets from there."""
    starts_text = ids < 0
    marks = indices_of(starts_text)
    origins = tf.gather(tf.gather(starts, marks) + 1, count_so_far(starts_text) - 1)
    splits = tf.concat([marks, [tf.size(ids)]], 0) - tf.range(tf.size(marks) + 1)
    fields = gather_each(indices_of(~starts_text), ids, starts - origins, ends - origins)
    return Tokens(*(tf.RaggedTensor.from_row_splits(field, splits, validate=False) for field in fields))


def _find_spans(texts: tf.Tensor, tokens: Tokens) -> Spans:
    """Narrows each token to its visible characters, and finds the tokens that begin words as BERT splits them."""
    source = Stream.decode(texts)
    points = source.points
    origins = tf.gather(indices_of(points == TEXT_START) + 1, tokens.ids.value_rowids())
    blank = is_whitespace(points) | source.is_mark | (points == 0x200B) | (points == 0xFEFF)
    visible = indices_of(~blank)
    first = tf.searchsorted(visible, origins + tokens.starts.values)
    after = tf.searchsorted(visible, origins + tokens.ends.values)
    shown = indices_of(first < after)
    firsts = tf.gather(visible, tf.gather(first, shown))
    lasts = tf.gather(visible, tf.gather(after, shown) - 1)

    breaks = tf.pad(count_so_far(blank | is_solitary(points)), [[1, 0]])
    before = previous(lasts, 0)
    # Several tokens may share a character. The first of them alone can begin a word.
    begins = (firsts > before) & (tf.gather(breaks, firsts + 1) > tf.gather(breaks, before))
    origins = tf.gather(origins, shown)
    fields = (firsts - origins, lasts + 1 - origins, tf.cast(begins, tf.int32))
    zeros = tf.zeros_like(tokens.ids.values)
    return Spans(tokens.ids, *(tokens.ids.with_values(placed(field, shown, zeros)) for field in fields))
