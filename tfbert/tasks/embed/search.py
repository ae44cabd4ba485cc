"""Searching a collection: its queries, its documents, which of those belong together, and what each query finds."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfbert.errors import UserError
from tfbert.formats.beir import Beir, read_texts
from tfbert.items.pairs import Pair
from tfbert.readers.reading import Reading
from tfbert.readers.records import plain_text
from tfbert.scoring.ranking import DEPTH

DOCUMENTS_AT_ONCE = 2048
QUERIES_AT_ONCE = 1024


def text_key(text: str) -> bytes:
    """A key that is equal for texts that differ only in case or spacing."""
    return hashlib.blake2b(plain_text(text).encode(errors="surrogatepass"), digest_size=8).digest()


class Collection(NamedTuple):
    """Queries and documents, each known by its place in its list."""

    queries: list[str]
    documents: Callable[[], Iterable[str]]  # There may be more than memory holds.
    relevant: list[dict[int, float]]  # Each query's documents, with their grades. Those below 0 are not in the corpus.
    itself: dict[int, int]  # For a query that is among the documents: that document, which it cannot find.


def from_pairs(pairs: Iterable[Pair], more: Iterable[str] = ()) -> Collection:
    """A collection whose queries are the anchors.

    Positives, negatives and any `more` are the documents. Equal texts count once.
    """
    queries: dict[bytes, tuple[str, dict[int, float]]] = {}
    documents: dict[bytes, tuple[int, str]] = {}

    def number(text: str) -> int:
        return documents.setdefault(text_key(text), (len(documents), text))[0]

    for pair in pairs:
        positive, *_ = map(number, pair.texts[1:])
        queries.setdefault(text_key(pair.anchor), (pair.anchor, {}))[1][positive] = 1
    for text in more:
        number(text)
    relevant = [grades for _, grades in queries.values()]
    copies = {place: documents[key][0] for place, key in enumerate(queries) if key in documents}
    itself = {query: document for query, document in copies.items() if document not in relevant[query]}
    texts = [text for _, text in documents.values()]
    return Collection([text for text, _ in queries.values()], lambda: texts, relevant, itself)


def from_beir(beir: Beir, reading: Reading, keeps_same_ids: bool = False) -> Collection:
    """As in BEIR, every judged query counts, and none finds the document that has its own id."""
    judgements = beir.judgements(reading)
    if not reading.rules.reads_by_format:
        judgements = {query: grades for query, grades in judgements.items() if grades}
    queries = beir.judged_queries(judgements, reading)
    wanted = {name for grades in judgements.values() for name in grades}
    places = {query.id: place for place, query in enumerate(queries)}
    numbers = dict[str, int]()
    itself = {}
    for number, document in enumerate(read_texts(beir.corpus, reading)):
        if document.id in wanted and numbers.setdefault(document.id, number) != number:
            raise document.line.refusal(f"an earlier document has the id {document.id!r} too.")
        if document.id in places and not keeps_same_ids:
            itself[places[document.id]] = number
    if not numbers:
        raise UserError(f"{beir.corpus} has none of the documents that {beir.qrels} names.")
    if missing := sorted(wanted - numbers.keys()):
        lacking = f"{beir.corpus} lacks {len(missing):,} relevant document(s), such as {missing[0]!r}."
        reading.warn("missing", f"{lacking} They count as not found.")
        numbers |= {name: -number for number, name in enumerate(missing, 1)}
    relevant = [{numbers[name]: grade for name, grade in judgements[query.id].items()} for query in queries]
    hidden = [query for query, document in itself.items() if document in relevant[query]]
    problem = f"In {beir.qrels}, {len(hidden):,} queries have the id of a relevant document, which BEIR never finds."
    if not reading.rules.reads_by_format:
        itself = {query: document for query, document in itself.items() if query not in hidden}
    elif 2 * len(hidden) > len(queries):
        raise UserError(f"{problem} Give --keep-same-ids.")
    elif hidden:
        reading.warn("same ids", f"{problem} --keep-same-ids lets them.")

    def documents() -> Iterator[str]:
        return (document.text for document in read_texts(beir.corpus, reading.aside()))

    return Collection([query.text for query in queries], documents, relevant, itself)


class Found(NamedTuple):
    """What each query has found among some documents."""

    documents: np.ndarray  # [queries, at most DEPTH]
    similarities: np.ndarray
    all_mass: np.ndarray  # [queries]: the sum of exp(scale x cosine), for the loss.
    relevant_mass: np.ndarray

    def rankings(self) -> list[list[int]]:
        """Each query's documents, the best first, without one that it cannot find."""
        return [
            own[np.isfinite(values)].tolist() for own, values in zip(self.documents, self.similarities, strict=True)
        ]

    @classmethod
    def merged(cls, parts: Sequence["Found"]) -> "Found":
        """The findings of several searches as one.

        The best come first, and of equal ones the earlier document, however the documents were split.
        """
        documents = np.concatenate([part.documents for part in parts], 1)
        similarities = np.concatenate([part.similarities for part in parts], 1)
        best = np.lexsort((documents, -similarities))[:, :DEPTH]
        return cls(
            np.take_along_axis(documents, best, 1),
            np.take_along_axis(similarities, best, 1),
            np.sum([part.all_mass for part in parts], 0),
            np.sum([part.relevant_mass for part in parts], 0),
        )


class Search:
    """Exact search by dot product, over documents that come a few at a time, so that memory follows the queries."""

    def __init__(self, queries: np.ndarray, collection: Collection, scale: float) -> None:
        self._queries = queries
        self._scale = scale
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
        self._found = Found.merged([self._found, Found(*map(np.concatenate, zip(*parts, strict=True)))])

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
        best = np.argsort(-products, 1, kind="stable")[:, :DEPTH]
        relevant_mass = np.bincount(rows, mass[rows, columns], len(queries))
        return Found(documents[best], np.take_along_axis(products, best, 1), mass.sum(1), relevant_mass)


def _as_array(pairs: Iterable[tuple[int, int]]) -> np.ndarray:
    return np.array(list(pairs), np.int64).reshape(-1, 2)
