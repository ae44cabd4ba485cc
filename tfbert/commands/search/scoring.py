"""Scores what `search` answers, by judgements that name documents by their ids."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfbert.commands.search.search import Hit, Searcher
from tfbert.config import JudgementSettings
from tfbert.config.search import BM25
from tfbert.console import Progress
from tfbert.errors import UserError
from tfbert.formats.beir import Beir, find_with_splits
from tfbert.readers.reading import Reading
from tfbert.retrieval.collection import text_hashes
from tfbert.retrieval.judgements import Judgements
from tfbert.scoring.ranking import score_each


def score_search(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The scores of the --top-k documents, and beside them those without the reranker and those of BM25 alone."""
    settings = JudgementSettings.pick(given)
    reading = Reading(settings)
    judged, is_beir = _read_judgements(settings, reading)
    searcher = Searcher(name, given)
    ids = sorted(searcher.index.ids())
    relevant, itself = judged.among(ids, f"The index in {name}", reading, settings.keep_same_ids or not is_beir)
    numbers = {document: number for number, document in enumerate(ids)}
    rankings = collections.defaultdict[str, list[list[int]]](list)
    with Progress("Searching", len(judged.queries)) as progress:
        for place, query in enumerate(judged.queries.values()):
            hidden = ids[itself[place]] if place in itself else None
            for prefix, hits in _ways(searcher, query, hidden).items():
                rankings[prefix].append([numbers[passage.id] for passage, _ in searcher.documents(hits)])
            progress.update(place + 1)
    reading.tell_total()
    top = searcher.settings.top_k
    each = {
        prefix + score: 100 * values
        for prefix, found in rankings.items()
        for score, values in score_each(found, relevant, top, top).items()
    }
    scores = _means(each) | {"queries": len(relevant)}
    if searcher.retriever or searcher.reranker:
        scores |= _of_unseen(searcher, list(judged.queries.values()), each)
    return scores


def _means(each: Mapping[str, np.ndarray], counts: np.ndarray | bool = True) -> dict[str, float]:
    return {score: float(values.mean(where=counts)) for score, values in each.items()}


def _of_unseen(searcher: Searcher, queries: Sequence[str], each: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The scores without the queries that either model was trained on, if its run knows any."""
    from tfbert.data.hold_out import hash_of
    from tfbert.run.trained_rows import text_hashes_of_model, unseen_scores
    from tfbert.tasks import Embed, Rerank

    is_seen = np.zeros(len(queries), bool)
    if searcher.retriever:
        is_seen |= np.isin(text_hashes(queries), text_hashes_of_model(Embed(), searcher.retriever.folder))
    if searcher.reranker:
        hashes = np.array([hash_of([query]) for query in queries], np.uint64)
        is_seen |= np.isin(hashes, text_hashes_of_model(Rerank(), searcher.reranker.folder))
    return unseen_scores(is_seen, lambda: _means(each, ~is_seen))


def _ways(searcher: Searcher, query: str, hidden: str | None) -> dict[str, Iterable[Hit]]:
    """The passages of each way to search, by the prefix of its scores, without those of the `hidden` document."""

    def retrieve(retriever: str) -> Iterator[Hit]:
        return (hit for hit in searcher.retrieve(query, retriever) if hit[0].id != hidden)

    hits = retrieve(searcher.settings.retriever)
    if not searcher.settings.reranker:
        return {"": hits, "bm25_": retrieve(BM25)}
    hits, candidates = itertools.tee(hits)
    return {"": searcher.rerank(query, candidates), "retriever_": hits, "bm25_": retrieve(BM25)}


def _read_judgements(settings: JudgementSettings, reading: Reading) -> tuple[Judgements, bool]:
    """The judgements, and whether they are BEIR's."""
    paths = find_with_splits(settings.eval or (), "test")
    if len(paths) != 1:
        raise UserError(f"--eval must name one table of judgements or a BEIR folder, and names {len(paths)} files.")
    if beir := Beir.of(paths[0]):
        return Judgements.of_beir(beir, reading), True
    return Judgements.of_table(paths[0], settings, reading), False
