"""What is searched: queries, documents, and which of those belong together."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tfbert.data.hold_out import plain_text
from tfbert.errors import UserError
from tfbert.readers.beir import Beir, Text, read_texts
from tfbert.readers.pairs import Pair
from tfbert.readers.reading import Reading


def text_key(text: str) -> bytes:
    """Equal for texts that differ only in case or spacing."""
    return hashlib.blake2b(plain_text(text).encode(errors="surrogatepass"), digest_size=8).digest()


class Collection(NamedTuple):
    """Queries and documents go by their places."""

    queries: list[str]
    documents: Callable[[], Iterable[str]]  # There may be more than memory holds.
    relevant: list[dict[int, float]]  # Each query's documents, with their grades. Those below 0 are not in the corpus.
    itself: dict[int, int]  # For a query that is among the documents, and not as its own answer: that document.


def from_pairs(pairs: Iterable[Pair], more: Iterable[str] = ()) -> Collection:
    """Anchors are the queries. Positives, negatives and any `more` are the documents. Equal texts count once."""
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
    numbers, itself = dict[str, int](), {}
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
