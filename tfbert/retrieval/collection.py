"""A collection: its queries, its documents, and which of those belong together."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from more_itertools import unique_everseen

from tfbert.formats.beir import Beir, read_texts
from tfbert.items.pairs import Pair
from tfbert.readers.reading import Reading
from tfbert.readers.records import plain_text
from tfbert.retrieval.bm25 import Bm25
from tfbert.retrieval.judgements import Judgements


def text_key(text: str) -> bytes:
    """A key that is equal for texts that differ only in case or spacing."""
    return hashlib.blake2b(plain_text(text).encode(errors="surrogatepass"), digest_size=8).digest()


def text_hashes(texts: Iterable[str]) -> np.ndarray:
    """Each text's key as a number."""
    return np.frombuffer(b"".join(map(text_key, texts)), np.uint64)


class Collection(NamedTuple):
    """Queries and documents, each known by its place in its list."""

    queries: list[str]
    documents: Callable[[], Iterable[str]]  # There may be more than memory holds.
    relevant: list[dict[int, float]]  # Each query's documents, with their grades. Those below 0 are not in the corpus.
    itself: dict[int, int]  # For a query that is among the documents: that document, which it cannot find.
    listed: Sequence[Sequence[int]] = ()  # The documents that came with each query, relevant or not.

    def texts_of(self, numbers: Iterable[int]) -> dict[int, str]:
        wanted = set(numbers)
        return {number: text for number, text in enumerate(self.documents()) if number in wanted}

    def answerable(self) -> "Collection":
        """Of a collection that was made of pairs, the queries that have a relevant document."""
        kept = [query for query, grades in enumerate(self.relevant) if grades]
        return self._replace(
            queries=[self.queries[query] for query in kept],
            relevant=[self.relevant[query] for query in kept],
            itself={place: self.itself[query] for place, query in enumerate(kept) if query in self.itself},
            listed=[self.listed[query] for query in kept],
        )

    def by_bm25(self, depth: int) -> list[list[int]]:
        """Each query's documents, the best first."""
        with Bm25.of(self.documents()) as words:
            return [
                [number for number, _ in words.search(text, depth + 1) if number != self.itself.get(query)][:depth]
                for query, text in enumerate(self.queries)
            ]

    def lists_by_bm25(self) -> list[list[int]]:
        """Each query's `listed` documents, the best first. Their order in the file, which may tell, breaks no tie."""
        rankings = []
        with Bm25.of(self.documents()) as words:
            for query, own in zip(self.queries, self.listed, strict=True):
                hits = words.search(query, len(own), among=own)
                hits.sort(key=lambda hit: (-hit[1], text_key(f"{hit[0]} {query}")))
                rankings.append([number for number, _ in hits])
        return rankings


def from_pairs(pairs: Iterable[Pair], more: Callable[[], Iterable[str]] = tuple) -> Collection:
    """A collection whose queries are the anchors, and in which a pair's score is a grade.

    Positives, negatives and any `more` are the documents. Equal texts count once.
    """
    queries: dict[bytes, tuple[str, dict[int, float]]] = {}
    documents: dict[bytes, tuple[int, str]] = {}

    def number(text: str) -> int:
        return documents.setdefault(text_key(text), (len(documents), text))[0]

    for pair in pairs:
        positive, *negatives = map(number, pair.texts[1:])
        grades = queries.setdefault(text_key(pair.anchor), (pair.anchor, {}))[1]
        grade = 1 if pair.score is None else pair.score
        grades[positive] = max(grade, grades.get(positive, grade))
        grades.update({negative: 0 for negative in negatives if negative not in grades})
    relevant = [{number: grade for number, grade in grades.items() if grade > 0} for _, grades in queries.values()]

    def texts() -> Iterator[str]:
        return unique_everseen(itertools.chain((text for _, text in documents.values()), more()), key=text_key)

    places = {key: place for place, key in enumerate(queries)}
    keys = map(text_key, texts() if queries else ())
    copies = {places[key]: number for number, key in enumerate(keys) if key in places}
    itself = {query: document for query, document in copies.items() if document not in relevant[query]}
    listed = [list(grades) for _, grades in queries.values()]
    return Collection([text for text, _ in queries.values()], texts, relevant, itself, listed)


def from_beir(beir: Beir, reading: Reading, keeps_same_ids: bool = False) -> Collection:
    judged = Judgements.of_beir(beir, reading)

    def ids() -> Iterator[str]:
        wanted, seen = judged.wanted(), set()
        for document in read_texts(beir.corpus, reading):
            if document.id in seen:
                raise document.line.refusal(f"an earlier document has the id {document.id!r} too.")
            if document.id in wanted:
                seen.add(document.id)
            yield document.id

    def documents() -> Iterator[str]:
        return (document.text for document in read_texts(beir.corpus, reading.aside()))

    relevant, itself = judged.among(ids(), str(beir.corpus), reading, keeps_same_ids)
    return Collection(list(judged.queries.values()), documents, relevant, itself)
