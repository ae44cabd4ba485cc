"""Asks an index. A search by words alone loads no TensorFlow."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from more_itertools import take, unique_everseen

from tfbert.commands.search.folder import IndexFolder
from tfbert.config import SearchSettings
from tfbert.config.search import BM25, CANDIDATES
from tfbert.console import log
from tfbert.errors import UserError
from tfbert.retrieval.index import DEPTH, Index, Passage, fused

if TYPE_CHECKING:
    from tfbert.tasks.embed.retriever import Retriever
    from tfbert.tasks.rerank.task import Reranker

Hit = tuple[Passage, float]


class Searcher:
    """An index with its models."""

    def __init__(self, name: str, given: Mapping[str, Any]) -> None:
        self.settings = settings = SearchSettings.pick(given)
        folder = IndexFolder(name)
        record = folder.read_finished()
        by_vectors = settings.retriever != BM25
        self.index = Index(folder.path / record["content"], record["probes"] if by_vectors else None)
        if self.index.vectors and self.index.vectors.count != record["passages"]:
            raise UserError(f"The index in {name} lacks some of its vectors. Delete it, and build it again.")
        self.retriever = _own_model(name, record, settings.model) if by_vectors else None
        self.reranker = _open_reranker(settings.reranker) if settings.reranker else None
        if settings.candidates and settings.candidates < settings.top_k:
            log.warning(
                f"Only the {settings.candidates} --candidates can be answers, so --top-k {settings.top_k} is not "
                "reached, and the reranker's scores suffer."
            )

    def __call__(self, query: str) -> list[dict[str, Any]]:
        """The best documents, each with its best passage."""
        if not query.strip():
            raise UserError("The query is empty.")
        if self.settings.retriever != "vectors" and not self.index.words.search(query, 1):
            log.warning(f"No document has a word of {query[:80]!r}.")
        found = self.documents(self.rerank(query, self.retrieve(query, self.settings.retriever)))
        return [
            {"rank": rank, "score": score, "id": one.id, "title": one.title, "start": one.start, "text": one.text}
            for rank, (one, score) in enumerate(found, 1)
        ]

    def documents(self, hits: Iterable[Hit]) -> list[Hit]:
        """The best passage of each of the best documents."""
        return take(self.settings.top_k, unique_everseen(hits, key=lambda hit: hit[0].document))

    def rerank(self, query: str, hits: Iterable[Hit]) -> Iterable[Hit]:
        """The first hits in the reranker's order, if there is one."""
        if not self.reranker:
            return hits
        count = self.settings.candidates or max(CANDIDATES, 3 * self.settings.top_k)
        passages = [passage for passage, _ in take(count, hits)]
        ranked = self.reranker.rank(query, [passage.titled for passage in passages])
        return [(passages[one["index"]], one["score"]) for one in ranked]

    def retrieve(self, query: str, retriever: str) -> Iterator[Hit]:
        """Passages, the best first. The search goes deeper only if more are taken."""
        vector = self.retriever([query], "query")[0] if self.retriever and retriever != BM25 else None
        seen: set[int] = set()
        depth = DEPTH
        lowest = math.inf
        while True:
            ways = []
            if retriever != "vectors":
                ways.append(self.index.words.search(query, depth))
            if vector is not None and self.index.vectors:
                ways.append(self.index.vectors.search(vector, depth, self.settings.exact))
            for number, score in fused(ways) if ways[1:] else ways[0]:
                if number not in seen:
                    seen.add(number)
                    lowest = min(lowest, score)  # A deeper search scales its scores anew.
                    yield self.index.passage(number), lowest
            if all(len(way) < depth for way in ways):
                return
            depth *= 4


def _own_model(index: str, record: Mapping[str, Any], moved_to: str | None) -> "Retriever":
    from tfbert.modeling.folder import find_model
    from tfbert.tasks.embed.task import open_retriever

    name = moved_to or record["model"]
    remedy = "--model says where that one is now, and --retriever bm25 needs none."
    try:
        retriever = open_retriever(find_model(name))
    except UserError as error:
        raise UserError(f"{error} The index in {index} was built with {record['model']}. {remedy}") from error
    if retriever.digest() != record["model_digest"]:
        raise UserError(
            f"{name} gives other vectors than the model that built {index}: {record['model']}, as it was then. {remedy}"
        )
    return retriever


def _open_reranker(name: str) -> "Reranker":
    from tfbert.modeling.folder import find_model
    from tfbert.tasks.rerank.task import Reranker

    return Reranker(find_model(name))
