"""Cuts a corpus into sequences, and those into two segments. Every token lands in exactly one sequence."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfbert import hashing
from tfbert.config import PretrainSettings
from tfbert.data.hold_out import HoldOut
from tfbert.data.store import Shard
from tfbert.readers.corpus import Passage, split_sentences
from tfbert.streams import in_groups, map_on_threads
from tfbert.tasks.pretraining.next_sentence import partners
from tfbert.text import Tokenizer, Vocabulary, as_tensor

REVISION = 1  # Part of a store's fingerprint. Raise it when the same text would give other shards.
SHARD_TOKENS = 2**22
CHARACTERS_AT_ONCE = 2**22  # In fewer, more of the words would be distinct.
_BATCH_CHARACTERS = 2**17  # A shard of `cut_corpus` is a whole number of such batches.
CHINESE_CHARACTER = "[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f]"
_SPACED = re.compile(rf"{CHINESE_CHARACTER}\s+{CHINESE_CHARACTER}")
_WORD = re.compile(f"{CHINESE_CHARACTER}+")
_LONGEST_WORD = 8  # A longer run of characters is a clause.
_DECIDING_CHARACTERS = 2**16  # A document may be too long to keep in memory.


class Stretch(NamedTuple):
    """A stretch of the corpus as tokens."""

    tokens: np.ndarray
    sentence_lengths: np.ndarray
    opens_document: np.ndarray  # For each sentence.
    joined: np.ndarray = np.zeros(0, np.uint8)  # For each token, as `joined_characters` gives it; or nothing.

    @staticmethod
    def of(runs: Iterable["Stretch"]) -> "Stretch":
        return Stretch(*map(np.concatenate, zip(*runs, strict=True)))

    def document_edges(self) -> np.ndarray:
        """Where each document that has any token starts, and where the last one ends."""
        sentence_starts = np.cumsum(self.sentence_lengths) - self.sentence_lengths
        return np.union1d(sentence_starts[self.opens_document], [0, len(self.tokens)])

    def without(self, dropped: np.ndarray) -> "Stretch":
        """Without some documents. `dropped` has packed bits, one for each that has any token."""
        if not dropped.any():
            return self
        edges = self.document_edges()
        of_tokens = np.repeat(np.unpackbits(dropped, count=len(edges) - 1) == 0, np.diff(edges))
        of_sentences = np.append(of_tokens, False)[np.cumsum(self.sentence_lengths) - self.sentence_lengths]
        joined = self.joined[of_tokens] if len(self.joined) else self.joined
        return Stretch(
            self.tokens[of_tokens], self.sentence_lengths[of_sentences], self.opens_document[of_sentences], joined
        )


def token_dtype(vocabulary: Vocabulary) -> type:
    return np.uint16 if len(vocabulary) <= 2**16 else np.int32


def tokenizing(tokenizer: Tokenizer, settings: PretrainSettings) -> Callable[[list[Passage]], Stretch]:
    """A function from passages to their tokens, which several threads may call at once."""
    vocabulary = tokenizer.vocabulary
    to_ids = tokenizer.in_bulk()

    def tokenize(passages: list[Passage]) -> Stretch:
        texts, opens = _sentences(passages, vocabulary.keeps_spaces)
        ids = to_ids(as_tensor(texts))
        splits = ids.row_splits.numpy()
        joined = joined_characters(texts, splits, tokenizer) if settings.whole_word_mask else np.zeros(0, np.uint8)
        return Stretch(ids.values.numpy().astype(token_dtype(vocabulary)), np.diff(splits), opens, joined)

    return tokenize


def cut_corpus(
    passages: Iterable[Passage], tokenizer: Tokenizer, max_length: int, settings: PretrainSettings
) -> Iterator[Shard]:
    """The shards of a run that began before corpora were read in parts: all documents, cut as one stream."""
    batches = in_groups(passages, _BATCH_CHARACTERS, lambda passage: len(passage.text) + 1)
    runs = map_on_threads(tokenizing(tokenizer, settings), batches)
    for number, run in enumerate(map(Stretch.of, in_groups(runs, SHARD_TOKENS, lambda run: len(run.tokens)))):
        if len(run.tokens):
            yield cut_shard(number, run, tokenizer.vocabulary, max_length, settings)


def _sentences(batch: list[Passage], with_spaces: bool) -> tuple[list[str], np.ndarray]:
    """The passages' sentences, and for each whether it opens a document."""
    sentences = []
    opens = []
    for passage in batch:
        found = split_sentences(passage.text)
        sentences += _as_running_text(found, passage) if with_spaces else found
        opens += [passage.opens_document] + [False] * (len(found) - 1)
    return sentences, np.array(opens)


def _as_running_text(sentences: list[str], passage: Passage) -> list[str]:
    """The sentences, each with a space in front unless it opens a document or stood directly after the one before."""
    spaced = list[str]()
    end = 0
    for sentence in sentences:
        start = passage.text.index(sentence, end)
        is_apart = start > end if spaced else not passage.opens_document
        spaced.append(f" {sentence}" if is_apart and sentence[:1].strip() else sentence)
        end = start + len(sentence)
    return spaced


def cut_shard(number: int, run: Stretch, vocabulary: Vocabulary, max_length: int, settings: PretrainSettings) -> Shard:
    """A shard whose example i is `first[i]` tokens from `starts[i]` on, and then `second[i]` more."""
    sentence_starts = np.cumsum(run.sentence_lengths) - run.sentence_lengths
    opened = np.unique(sentence_starts[run.opens_document])
    cutter = _Cutter(np.unique(sentence_starts).tolist(), vocabulary.continues_word[run.tokens], number)
    room = vocabulary.template.room(max_length, pair=settings.nsp)

    rows = []
    for document, (begin, end) in enumerate(itertools.pairwise(run.document_edges().tolist())):
        for start, stop in cutter.sequences(begin, end, room, settings.short_seq_prob):
            middle = cutter.middle(start, stop, whole=stop - start == end - begin) if settings.nsp else stop
            rows.append((start, middle - start, stop - middle, document))
    starts, first, second, documents = np.array(rows, np.int32).T

    # Sorted so that `pairing` finds second segments of equal length side by side.
    order = np.lexsort((hashing.bits(hashing.Purpose.CUT, number, starts), second))
    lengths = first + second + vocabulary.template.added(pair=second > 0).astype(np.int32)
    columns = {"starts": starts, "first": first, "second": second, "documents": documents, "lengths": lengths}
    arrays = {name: column[order] for name, column in columns.items()} | {"tokens": run.tokens}
    indices = np.arange(len(order))
    totals = {
        "documents": np.count_nonzero(opened < len(run.tokens)),
        "pairs": np.count_nonzero(second),
        "random_pairs": np.count_nonzero(partners(arrays, indices, 0, 0, number) != indices),
        "token_counts": np.bincount(run.tokens, minlength=len(vocabulary)),
    }
    if run.joined.any():
        arrays["joined"] = run.joined
        totals["joined"] = np.count_nonzero(run.joined)
    return Shard(arrays, totals)


class _Cutter:
    """Cuts between sentences where it can, else between words, else anywhere."""

    def __init__(self, sentence_starts: Sequence[int], continues_word: np.ndarray, shard: int) -> None:
        self._sentence_starts = sentence_starts
        self._continues_word = continues_word
        self._draws = (
            draw
            for block in itertools.count()
            for draw in hashing.uniform(hashing.Purpose.CUT, shard, block, np.arange(1024)).tolist()
        )

    def sequences(self, start: int, end: int, room: int, short_seq_prob: float) -> Iterator[tuple[int, int]]:
        while start < end:
            limit = 2 + int(next(self._draws) * (room - 1)) if next(self._draws) < short_seq_prob else room
            stop = min(start + limit, end)
            if stop < end:
                stop = (self._sentences(start, stop + 1) or self._words(start, stop + 1) or [stop])[-1]
            yield start, stop
            start = stop

    def middle(self, start: int, stop: int, whole: bool) -> int:
        """Where the second segment starts. A `whole` document of one sentence has no next, and stays single."""
        places = self._sentences(start, stop) or ([] if whole else self._words(start, stop))
        return places[int(next(self._draws) * len(places))] if places else stop

    def _sentences(self, after: int, before: int) -> Sequence[int]:
        starts = self._sentence_starts
        return starts[bisect.bisect_right(starts, after) : bisect.bisect_left(starts, before)]

    def _words(self, after: int, before: int) -> Sequence[int]:
        return (after + 1 + np.flatnonzero(~self._continues_word[after + 1 : before])).tolist()


def joined_characters(sentences: Sequence[str], first_tokens: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """For whole-word masking: 1 for each token of the sentences that is a later character of a Chinese word.

    The tokenizer parts every character, so only the spaces of a corpus show its words.
    """
    joined = np.zeros(first_tokens[-1], np.uint8)
    spaced = [number for number, sentence in enumerate(sentences) if _SPACED.search(sentence)]
    if not spaced:
        return joined
    all_starts = tokenizer.tokenize_with_spans(as_tensor(sentences[number] for number in spaced)).starts.to_list()
    for number, starts in zip(spaced, all_starts, strict=True):
        words = (word for word in _WORD.finditer(sentences[number]) if len(word[0]) <= _LONGEST_WORD)
        later = {place for word in words for place in range(word.start() + 1, word.end())}
        joined[first_tokens[number] : first_tokens[number + 1]] = [start in later for start in starts]
    return joined


def is_held_out(document: Iterable[Passage], hold_out: HoldOut) -> bool:
    start = next(in_groups(document, _DECIDING_CHARACTERS, lambda passage: len(passage.text)))
    return hold_out.draws(" ".join(passage.text for passage in start))


def side_of(passages: Iterable[Passage], hold_out: HoldOut, is_held: bool) -> Iterator[Passage]:
    """For `cut_corpus`: the passages of the documents that are held out, or of the others."""
    opened = 0

    def document_number(passage: Passage) -> int:
        nonlocal opened
        opened += passage.opens_document
        return opened

    for _, document in itertools.groupby(passages, document_number):
        parts = in_groups(document, _DECIDING_CHARACTERS, lambda passage: len(passage.text))
        start = next(parts)
        if is_held_out(start, hold_out) == is_held:
            yield from itertools.chain(start, itertools.chain.from_iterable(parts))


def random_shards(count: int, vocabulary: Vocabulary, max_length: int, settings: PretrainSettings) -> Iterator[Shard]:
    """Random tokens for timing a machine: `count` documents, each of two sentences that fill a sequence."""
    room = vocabulary.template.room(max_length, pair=settings.nsp)
    ordinary = np.setdiff1d(np.arange(len(vocabulary)), vocabulary.special_ids).astype(np.int32)
    shard_size = SHARD_TOKENS // room
    for number, first in enumerate(range(0, count, shard_size)):
        documents = min(shard_size, count - first)
        tokens = ordinary[hashing.below(len(ordinary), hashing.Purpose.CUT, number, np.arange(documents * room))]
        run = Stretch(tokens, np.tile([room // 2, room - room // 2], documents), np.tile([True, False], documents))
        yield cut_shard(number, run, vocabulary, max_length, settings)
