"""Searching a collection: its queries, its documents, which of those belong together, and what each query finds."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfbert.data.hold_out import plain_text
from tfbert.errors import UserError
from tfbert.readers.beir import Beir, Text, read_texts
from tfbert.readers.pairs import Pair
from tfbert.readers.reading import Reading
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
    itself: dict[int, int]  # For a query that is among the documents, and not as its own answer: that document.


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


def from_beir(beir: Beir, reading: Reading) -> Collection:
    judgements = beir.judgements(reading)
    queries = beir.judged_queries(judgements, reading)
    wanted = {name for grades in judgements.values() for name in grades}
    places = {query.id: place for place, query in enumerate(queries)}
    numbers = dict[str, int]()
    itself = {}
    for number, document in enumerate(read_texts(beir.corpus, reading)):
        if document.id in wanted and numbers.setdefault(document.id, number) != number:
            raise document.line.refusal(f"an earlier document has the id {document.id!r} too.")
        place = places.get(document.id)  # Two ids may also be equal by chance.
        is_copy = place is not None and _is_copy(document, queries[place])
        if place is not None and is_copy and document.id not in judgements[document.id]:
            itself[place] = number
    if not numbers:
        raise UserError(f"{beir.corpus} has none of the documents that {beir.qrels} names.")
    if missing := sorted(wanted - numbers.keys()):
        lacking = f"{beir.corpus} lacks {len(missing):,} relevant document(s), such as {missing[0]!r}."
        reading.warn("missing", f"{lacking} They count as not found.")
        numbers |= {name: -number for number, name in enumerate(missing, 1)}
    relevant = [{numbers[name]: grade for name, grade in judgements[query.id].items()} for query in queries]

    def documents() -> Iterator[str]:
        return (document.text for document in read_texts(beir.corpus, reading.aside()))

    return Collection([query.text for query in queries], documents, relevant, itself)


def _is_copy(document: Text, query: Text) -> bool:
    return text_key(query.text) in (text_key(document.text), text_key(document.untitled))


def beir_pairs(beir: Beir, reading: Reading) -> Iterator[Pair]:
    """Each query with each of its relevant documents."""
    judgements = beir.judgements(reading)
    wanted = {name for grades in judgements.values() for name in grades}
    texts = {document.id: document.text for document in read_texts(beir.corpus, reading) if document.id in wanted}
    if missing := sorted(wanted - texts.keys()):
        reading.warn("missing", f"{beir.corpus} lacks {len(missing):,} relevant document(s), such as {missing[0]!r}.")
    for query in beir.judged_queries(judgements, reading):
        yield from (Pair(query.line, query.text, texts[name]) for name in judgements[query.id] if name in texts)


class Found(NamedTuple):
    """What each query has found among some documents."""

    documents: np.ndarray  # [queries, at most DEPTH]
    cosines: np.ndarray
    all_mass: np.ndarray  # [queries]: the sum of exp(scale x cosine), for the loss.
    relevant_mass: np.ndarray

    @classmethod
    def merged(cls, parts: Sequence["Found"]) -> "Found":
        """The findings of several searches as one.

        The best come first, and of equal ones the earlier document, however the documents were split.
        """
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
    """Exact search by cosine, over documents that come a few at a time, so that memory follows the queries alone.

    Vectors have length 1.
    """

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
        cosines = self._queries[start : start + QUERIES_AT_ONCE] @ vectors.T

        def places_of(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            pairs = pairs[(pairs[:, 0] >= start) & (pairs[:, 0] < start + len(cosines))]
            pairs = pairs[np.isin(pairs[:, 1], documents)]
            return pairs[:, 0] - start, np.searchsorted(documents, pairs[:, 1])

        cosines[places_of(self._itself)] = -np.inf
        mass = np.exp(self._scale * cosines, dtype=np.float64)
        rows, columns = places_of(self._relevant)
        best = np.argsort(-cosines, 1, kind="stable")[:, :DEPTH]
        relevant_mass = np.bincount(rows, mass[rows, columns], len(cosines))
        return Found(documents[best], np.take_along_axis(cosines, best, 1), mass.sum(1), relevant_mass)


def _as_array(pairs: Iterable[tuple[int, int]]) -> np.ndarray:
    return np.array(list(pairs), np.int64).reshape(-1, 2)
