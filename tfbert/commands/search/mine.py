"""Adds hard negatives to pairs: the documents that a retriever finds first, but that are not the answer."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import chunked, unique_everseen
from scipy import special

from tfbert import writers
from tfbert.commands.flags import overrides_in
from tfbert.commands.models import choose_precision, open_trained
from tfbert.commands.search.building import build
from tfbert.config import EmbedSettings, MineSettings
from tfbert.config.search import BM25, MOST_NEGATIVES
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.formats.beir import corpus_around
from tfbert.items.pairs import Pair, rows_of_pairs
from tfbert.modeling.folder import find_model
from tfbert.readers.documents import read_documents
from tfbert.readers.records import name_key
from tfbert.retrieval.collection import text_key
from tfbert.retrieval.index import Index, Passage
from tfbert.storage.paths import name_files, watching
from tfbert.storage.scratch import private_folder
from tfbert.tasks.embed.retriever import Retriever
from tfbert.tasks.embed.task import Embed
from tfbert.tasks.rerank.task import Reranker

_ROWS_AT_ONCE = 256
_FIRST_DEPTH = 32
_MOST_JUDGED = 100  # The candidates that a reranker reads for a row, beyond --negatives.
Rows = list[tuple[Mapping[str, Any], list[Pair]]]  # Each row's cells, and its pairs, which share their anchor.


def mine(name: str, given: Mapping[str, Any], ranks: Communicator) -> None:
    """The ranks share the embedding of the documents, and rank 0 searches and writes."""
    settings = MineSettings.pick(given)
    overrides = overrides_in("mine", given) | {"max_negatives": MOST_NEGATIVES}  # None of a pair's own is added again.
    retriever = None
    if name == BM25:
        task = Embed(EmbedSettings.pick(overrides))
    else:
        with ranks.together(patient=True):
            folder, opened, max_length = open_trained(name, overrides, task_type=Embed)
        assert isinstance(opened, Embed)
        task = opened
        retriever = task.retriever(folder, max_length, choose_precision(given, folder.config, ranks))
    with ranks.together(patient=True):
        reranker = Reranker(find_model(settings.reranker)) if settings.reranker else None
        paths = task.find_files(settings.train, held_out=False)
        corpus = corpus_around(paths, settings.corpus)
        with watching(paths):
            rows = _read(task, paths)
    pairs = [pair for _, own in rows for pair in own]

    def passages() -> Iterator[Passage]:
        own = (text for pair in pairs for text in pair.texts[1:])
        more = (one.titled for path in corpus for one in read_documents(path, task.settings, task.reading, None))
        with watching(corpus):
            texts = unique_everseen(itertools.chain(own, more), key=text_key)
            yield from (Passage(number, "", "", 0, text) for number, text in enumerate(texts))
        task.reading.tell_total()

    with private_folder(settings.cache_dir, "mining") as work:
        _, probes = build(work, passages(), retriever, work, ranks, [pair.anchor for pair in pairs])

        def write() -> None:
            miner = _Miner(Index(work, probes), retriever, reranker, pairs, settings)
            _write(Path(settings.output), rows, miner.negatives(rows), settings)

        ranks.on_rank_zero(write, patient=True)


def _read(task: Embed, paths: Sequence[Path]) -> Rows:
    found = rows_of_pairs(paths, task.settings, task.reading, makes_pairs=True)
    rows: Rows = [(record.fields, pairs) for record, pairs in found]
    if not rows:
        raise UserError(f"There are no examples in {name_files(paths)}.")
    if scored := [pair for _, [pair, *_] in rows if pair.score is not None]:
        raise scored[0].line.refusal("a scored pair takes no negatives. Keep the good pairs, and give --ignore-scores.")
    return rows


class _Miner:
    """A document that comes nearly as close as the positive may be an answer too. BM25 alone cannot tell that."""

    def __init__(
        self,
        index: Index,
        retriever: Retriever | None,
        reranker: Reranker | None,
        pairs: Sequence[Pair],
        settings: MineSettings,
    ) -> None:
        self._index = index
        self._retriever = retriever
        self._reranker = reranker
        self._settings = settings
        self._answers: dict[bytes, set[bytes]] = {}
        for pair in pairs:
            self._answers.setdefault(text_key(pair.anchor), set()).add(text_key(pair.texts[1]))

    def negatives(self, rows: Rows) -> Iterator[list[str]]:
        for some in chunked((pairs for _, pairs in rows), _ROWS_AT_ONCE):
            for pairs, (query, ceiling) in zip(some, self._asked(some), strict=True):
                own = self._answers[text_key(pairs[0].anchor)].union(map(text_key, pairs[0].texts))
                found = (text for text in self._found(pairs[0].anchor, query, ceiling) if text_key(text) not in own)
                yield list(itertools.islice(self._judged(pairs, found), self._settings.negatives))

    def _asked(self, rows: Sequence[list[Pair]]) -> Iterator[tuple[np.ndarray | None, float]]:
        """Each row's vector, and the highest product that a negative may have with it."""
        if not self._retriever:
            yield from [(None, np.inf)] * len(rows)
            return
        queries = self._retriever([pairs[0].anchor for pairs in rows], "query")
        if self._reranker:
            yield from ((query, np.inf) for query in queries)
            return
        positives = iter(self._retriever([pair.texts[1] for pairs in rows for pair in pairs], "document"))
        for pairs, query in zip(rows, queries, strict=True):
            yield query, self._below(min(float(query @ next(positives)) for _ in pairs))

    def _below(self, positive: float) -> float:
        return positive - self._settings.margin * abs(positive)

    def _found(self, anchor: str, query: np.ndarray | None, ceiling: float) -> Iterator[str]:
        """The documents up to the ceiling, the best first. The search goes deeper only when it has to."""
        vectors = self._index.vectors
        seen: set[int] = set()
        depth = _FIRST_DEPTH
        while True:
            hits = (
                vectors.search(query, depth)
                if vectors and query is not None
                else self._index.words.search(anchor, depth)
            )
            yield from (self._index.passage(n).text for n, score in hits if n not in seen and score <= ceiling)
            if len(hits) < depth:
                return
            seen.update(number for number, _ in hits)
            depth *= 8

    def _judged(self, pairs: Sequence[Pair], found: Iterator[str]) -> Iterator[str]:
        if not self._reranker:
            yield from found
            return
        wanted = self._settings.negatives
        ceiling = self._below(special.expit(self._reranker.logits([pair.texts[:2] for pair in pairs])).min())
        for texts in chunked(itertools.islice(found, wanted + _MOST_JUDGED), wanted + 2):
            chances = special.expit(self._reranker.logits([(pairs[0].anchor, text) for text in texts]))
            yield from itertools.compress(texts, chances <= ceiling)


def _write(output: Path, rows: Rows, negatives: Iterator[list[str]], settings: MineSettings) -> None:
    taken = {name_key(name) for cells, _ in rows for name in cells}
    usual = itertools.chain(["negative"], (f"negative_{number}" for number in itertools.count(2)))
    names = list(itertools.islice((name for name in usual if name_key(name) not in taken), settings.negatives))
    found = list(negatives)
    if not any(found):
        raise UserError("No anchor has found a negative. Give more with --corpus FILES, or lower a model's --margin.")
    added = (dict(itertools.zip_longest(names, texts)) for texts in found)
    writers.write_rows(output, ({**cells, **new} for (cells, _), new in zip(rows, added, strict=True)))
    log.info(f"Wrote {len(rows):,} rows to {output}, with {sum(map(len, found)):,} negatives in {', '.join(names)}.")
    if short := sum(len(texts) < settings.negatives for texts in found):
        log.warning(
            f"{short:,} row(s) have fewer than {settings.negatives}. A lower --margin or a --corpus finds more."
        )
