"""Searching a collection exactly, by vectors that are never all in memory."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfbert.retrieval.collection import Collection
from tfbert.scoring.ranking import DEPTH

DOCUMENTS_AT_ONCE = 2048
QUERIES_AT_ONCE = 1024


class Found(NamedTuple):
    """What each query has found among some documents."""

    documents: np.ndarray  # [queries, at most the depth]
    similarities: np.ndarray
    all_mass: np.ndarray  # [queries]: the sum of exp(scale x cosine), for the loss.
    relevant_mass: np.ndarray

    def rankings(self) -> list[list[int]]:
        """Each query's documents, the best first, without one that it cannot find."""
        return [
            own[np.isfinite(values)].tolist() for own, values in zip(self.documents, self.similarities, strict=True)
        ]

    @classmethod
    def merged(cls, parts: Sequence["Found"], depth: int = DEPTH) -> "Found":
        """The findings of several searches as one.

        The best come first, and of equal ones the earlier document, however the documents were split.
        """
        documents = np.concatenate([part.documents for part in parts], 1)
        similarities = np.concatenate([part.similarities for part in parts], 1)
        best = np.lexsort((documents, -similarities))[:, :depth]
        return cls(
            np.take_along_axis(documents, best, 1),
            np.take_along_axis(similarities, best, 1),
            np.sum([part.all_mass for part in parts], 0),
            np.sum([part.relevant_mass for part in parts], 0),
        )


class Search:
    """Exact search by dot product, over documents that come a few at a time, so that memory follows the queries."""

    def __init__(self, queries: np.ndarray, collection: Collection, scale: float, depth: int = DEPTH) -> None:
        self._queries = queries
        self._scale = scale
        self._depth = depth
        count = len(queries)
        self._relevant = _as_array(
            (query, found) for query, grades in enumerate(collection.relevant) for found in grades
        )
        self._itself = _as_array(collection.itself.items())
        self._found = Found(np.zeros((count, 0), np.int64), np.zeros((count, 0), np.float32), *np.zeros((2, count)))
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, documents: np.ndarray, vectors: np.ndarray) -> None:
        self._waiting.append((documents, vectors))
        if sum(len(numbers) for numbers, _ in self._waiting) >= DOCUMENTS_AT_ONCE:
            self._compare_waiting()

    def result(self) -> Found:
        self._compare_waiting()
        return self._found

    def _compare_waiting(self) -> None:
        if not self._waiting:
            return
        documents, vectors = map(np.concatenate, zip(*self._waiting, strict=True))
        order = np.argsort(documents)
        self._waiting = []
        starts = range(0, len(self._queries), QUERIES_AT_ONCE)
        parts = [self._compare(start, documents[order], vectors[order]) for start in starts]
        self._found = Found.merged([self._found, Found(*map(np.concatenate, zip(*parts, strict=True)))], self._depth)

    def _compare(self, start: int, documents: np.ndarray, vectors: np.ndarray) -> Found:
        """Compares documents, whose ids ascend, with the queries from `start` on."""
        queries = self._queries[start : start + QUERIES_AT_ONCE]
        products = queries @ vectors.T
        lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(vectors, axis=1))

        def places_of(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            pairs = pairs[(pairs[:, 0] >= start) & (pairs[:, 0] < start + len(queries))]
            pairs = pairs[np.isin(pairs[:, 1], documents)]
            return pairs[:, 0] - start, np.searchsorted(documents, pairs[:, 1])

        products[places_of(self._itself)] = -np.inf
        mass = np.exp(self._scale * products / np.maximum(lengths, 1e-12), dtype=np.float64)
        rows, columns = places_of(self._relevant)
        best = np.argsort(-products, 1, kind="stable")[:, : self._depth]
        relevant_mass = np.bincount(rows, mass[rows, columns], len(queries))
        return Found(documents[best], np.take_along_axis(products, best, 1), mass.sum(1), relevant_mass)


def _as_array(pairs: Iterable[tuple[int, int]]) -> np.ndarray:
    return np.array(list(pairs), np.int64).reshape(-1, 2)
