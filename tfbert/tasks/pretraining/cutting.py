"""Cuts a corpus into sequences, and those into two segments. Every token lands in exactly one sequence."""

import bisect
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfbert import files, hashing
from tfbert.config import PretrainSettings
from tfbert.data.hold_out import HoldOut
from tfbert.data.shared_work import Piece, SharedWork
from tfbert.data.store import Shard
from tfbert.readers.corpus import Passage, split_sentences
from tfbert.streams import in_groups, map_on_threads
from tfbert.tasks.pretraining.next_sentence import partners
from tfbert.text import Tokenizer, Vocabulary, as_tensor

REVISION = 1  # Part of a store's fingerprint. Raise it when the same text would give other shards.
SHARD_TOKENS = 2**22
_BATCH_CHARACTERS = 2**17
_BATCHES_A_PIECE = 8
_TOTAL = "total/"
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


def token_dtype(vocabulary: Vocabulary) -> type:
    return np.uint16 if len(vocabulary) <= 2**16 else np.int32


def cut_corpus(
    passages: Iterable[Passage],
    tokenizer: Tokenizer,
    max_length: int,
    settings: PretrainSettings,
    work: SharedWork,
) -> Iterator[Shard]:
    """Shards whose example i is `first[i]` tokens from `starts[i]` on, and then `second[i]` more.

    They are the same however many threads, and processes with the same `work`, take part.
    """
    vocabulary = tokenizer.vocabulary
    to_ids = tokenizer.in_bulk()
    dtype = token_dtype(vocabulary)

    def tokenize(batches: list[list[Passage]]) -> Piece:
        sentences, opens = zip(*(_sentences(batch, vocabulary.keeps_spaces) for batch in batches), strict=True)
        texts = list(itertools.chain.from_iterable(sentences))
        ids = to_ids(as_tensor(texts))
        edges = np.cumsum([len(own) for own in sentences])[:-1]
        splits = ids.row_splits.numpy()
        tokens = np.split(ids.values.numpy().astype(dtype), splits[edges])
        joined = joined_characters(texts, splits, tokenizer) if settings.whole_word_mask else np.zeros(0, np.uint8)
        runs = map(Stretch, tokens, np.split(np.diff(splits), edges), opens, np.split(joined, splits[edges]))
        return {f"{index}/{name}": array for index, run in enumerate(runs) for name, array in run._asdict().items()}

    def cut(numbered: tuple[int, Stretch]) -> Piece:
        shard = cut_shard(*numbered, vocabulary, max_length, settings)
        return {**shard.arrays, **{f"{_TOTAL}{name}": np.asarray(value) for name, value in shard.totals.items()}}

    chunks = in_groups(in_groups(passages, _BATCH_CHARACTERS, lambda passage: len(passage.text) + 1), _BATCHES_A_PIECE)
    pieces = work.map(tokenize, chunks, _digest_text, 64, map_on_threads)
    runs = (
        Stretch(*(piece[f"{index}/{name}"] for name in Stretch._fields))
        for piece in pieces
        for index in range(len(piece) // len(Stretch._fields))
    )
    groups = in_groups(runs, SHARD_TOKENS, lambda run: len(run.tokens))
    joined = enumerate(Stretch(*map(np.concatenate, zip(*group, strict=True))) for group in groups)
    filled = ((number, run) for number, run in joined if len(run.tokens))
    for piece in work.map(cut, filled, _digest_tokens, 8):
        totals = {name.removeprefix(_TOTAL): piece.pop(name) for name in sorted(piece) if name.startswith(_TOTAL)}
        yield Shard(piece, totals)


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


def _digest_text(batches: list[list[Passage]]) -> str:
    text = "".join(f"{opens:d} {len(text)} {text}" for batch in batches for text, opens in batch)
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _digest_tokens(numbered: tuple[int, Stretch]) -> str:
    return files.digest([hashlib.sha256(array.data).hexdigest() for array in numbered[1]])


def cut_shard(number: int, run: Stretch, vocabulary: Vocabulary, max_length: int, settings: PretrainSettings) -> Shard:
    sentence_starts = np.cumsum(run.sentence_lengths) - run.sentence_lengths
    opened = np.unique(sentence_starts[run.opens_document])
    document_edges = np.union1d(opened, [0, len(run.tokens)])  # A shard may begin in the middle of a document.
    cutter = _Cutter(np.unique(sentence_starts).tolist(), vocabulary.continues_word[run.tokens], number)
    room = vocabulary.template.room(max_length, pair=settings.nsp)

    rows = []
    for document, (begin, end) in enumerate(itertools.pairwise(document_edges.tolist())):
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


def side_of(passages: Iterable[Passage], hold_out: HoldOut, is_held: bool) -> Iterator[Passage]:
    """For --hold-out: the passages of the documents that are held out, or of the others."""
    opened = 0

    def document_number(passage: Passage) -> int:
        nonlocal opened
        opened += passage.opens_document
        return opened

    for _, document in itertools.groupby(passages, document_number):
        parts = in_groups(document, _DECIDING_CHARACTERS, lambda passage: len(passage.text))
        start = next(parts)
        if hold_out.draws(" ".join(passage.text for passage in start)) == is_held:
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
