"""Exact search by cosine, over documents that are seen a few at a time."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfbert.scoring.ranking import DEPTH
from tfbert.tasks.embed.collection import Collection

DOCUMENTS_AT_ONCE, QUERIES_AT_ONCE = 2048, 1024


class Found(NamedTuple):
    """What each query has found among some documents."""

    documents: np.ndarray  # [queries, at most DEPTH]
    cosines: np.ndarray
    all_mass: np.ndarray  # [queries]: the sum of exp(scale x cosine), for the loss.
    relevant_mass: np.ndarray

    @classmethod
    def merged(cls, parts: Sequence["Found"]) -> "Found":
        """The best come first, and of equal ones the earlier document, however the documents were split."""
        documents = np.concatenate([part.documents for part in parts], 1)
        cosines = np.concatenate([part.cosines for part in parts], 1)
        best = np.lexsort((documents, -cosines))[:, :DEPTH]
        return cls(
            np.take_along_axis(documents, best, 1),
            np.take_along_axis(cosines, best, 1),
            np.sum([part.all_mass for part in parts], 0),
            np.sum([part.relevant_mass for part in parts], 0),
        )


class Search:
    """Memory follows the queries, and not the documents. Vectors have length 1."""

    def __init__(self, queries: np.ndarray, collection: Collection, scale: float) -> None:
        self._queries, self._scale, count = queries, scale, len(queries)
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
        order, self._waiting = np.argsort(documents), []
        starts = range(0, len(self._queries), QUERIES_AT_ONCE)
        parts = [self._compare(start, documents[order], vectors[order]) for start in starts]
        self._found = Found.merged([self._found, Found(*map(np.concatenate, zip(*parts, strict=True)))])

    def _compare(self, start: int, documents: np.ndarray, vectors: np.ndarray) -> Found:
        """For the queries from `start` on. The documents ascend."""
        cosines = self._queries[start : start + QUERIES_AT_ONCE] @ vectors.T

        def places_of(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            pairs = pairs[(pairs[:, 0] >= start) & (pairs[:, 0] < start + len(cosines))]
            pairs = pairs[np.isin(pairs[:, 1], documents)]
            return pairs[:, 0] - start, np.searchsorted(documents, pairs[:, 1])

        cosines[places_of(self._itself)] = -np.inf
        mass, (rows, columns) = np.exp(self._scale * cosines, dtype=np.float64), places_of(self._relevant)
        best = np.argsort(-cosines, 1, kind="stable")[:, :DEPTH]
        relevant_mass = np.bincount(rows, mass[rows, columns], len(cosines))
        return Found(documents[best], np.take_along_axis(cosines, best, 1), mass.sum(1), relevant_mass)


def _as_array(pairs: Iterable[tuple[int, int]]) -> np.ndarray:
    return np.array(list(pairs), np.int64).reshape(-1, 2)
