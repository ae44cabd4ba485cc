"""A collection: its queries, its documents, and which of those belong together."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from more_itertools import unique_everseen

from tfbert.errors import UserError
from tfbert.formats.beir import Beir, read_texts
from tfbert.items.pairs import Pair
from tfbert.readers.reading import Reading
from tfbert.readers.records import plain_text
from tfbert.retrieval.bm25 import Bm25


def text_key(text: str) -> bytes:
    """A key that is equal for texts that differ only in case or spacing."""
    return hashlib.blake2b(plain_text(text).encode(errors="surrogatepass"), digest_size=8).digest()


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
