"""A query's documents: those to learn from, and the candidates that are reranked for a score."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfbert.data.examples import Features
from tfbert.data.groups import Members
from tfbert.data.store import Store
from tfbert.errors import UserError
from tfbert.items.pairs import Pair
from tfbert.retrieval.collection import Collection, from_pairs, text_key
from tfbert.scoring.ranking import score_each, shuffled_ndcg
from tfbert.tasks.evaluation import Evaluation, search_evaluation
from tfbert.tasks.pairs import GroupedRows
from tfbert.tasks.rows import RowExamples

Rankings = Sequence[Sequence[int]]


class Judged(NamedTuple):
    """A query with documents whose relevance is known."""

    query: str
    documents: list[str]
    labels: list[float]  # From 0 to 1.
    source: int = 0
    is_graded: bool = False  # The files' scores tell better from worse, so it needs no negatives of ours.
    mined: int = 0  # So many of the documents are negatives that a retriever has found.


class Candidates(NamedTuple):
    """A held-out query with the documents that the retriever has found for it."""

    query: str
    documents: list[str]  # The texts of the first of the `ranking`. An empty one stands in if there is none.
    labels: list[float]
    ranking: Sequence[int]
    by_bm25: Sequence[int]
    relevant: Mapping[int, float]


def judged_lists(pairs: Iterable[Pair]) -> list[Judged]:
    """Each query of each source with all its documents. Scores beyond 0 to 1 are scaled to that range."""
    lists = collections.defaultdict[tuple[int, bytes], dict[bytes, tuple[str, float]]](dict)
    queries: dict[bytes, str] = {}
    has_scores = False
    for pair in pairs:
        has_scores = pair.score is not None
        key = text_key(pair.anchor)
        queries.setdefault(key, pair.anchor)
        documents = lists[pair.source, key]
        grades = itertools.chain([1 if pair.score is None else pair.score], itertools.repeat(0))
        for text, grade in zip(pair.texts[1:], grades, strict=False):  # Of two grades for one text, the higher counts.
            known = documents.setdefault(text_key(text), (text, grade))
            documents[text_key(text)] = known[0], max(known[1], grade)
    found = {grade for documents in lists.values() for _, grade in documents.values()}
    if max(found) <= 0 and len(found) == 1:
        raise UserError("No pair has a score above 0. If they all belong together, give --ignore-scores.")
    least = min(found) if min(found) < 0 or (max(found) > 1 and len(found) > 1) else 0
    spread = 1 if 0 <= min(found) < max(found) <= 1 else max(found) - least
    judged = []
    for (source, key), own in lists.items():
        labels = [(grade - least) / spread for _, grade in own.values()]
        judged.append(
            Judged(queries[key], [text for text, _ in own.values()], labels, source, has_scores and len(found) > 1)
        )
    return judged


def with_negatives(
    lists: Sequence[Judged], pool: Callable[[], Iterable[str]], retrieve: Callable[[Collection], Rankings], count: int
) -> Iterator[Judged]:
    """The lists, with negatives for those that have none. They are spread evenly over the candidates in the pool."""
    lacking = {number: own for number, own in enumerate(lists) if min(own.labels) == 1 and not own.is_graded}
    if not lacking:
        yield from lists
        return
    answers = collections.defaultdict[bytes, set[bytes]](set)  # In any source.
    for own in lists:
        answers[text_key(own.query)].update(map(text_key, [own.query, *itertools.compress(own.documents, own.labels)]))
    keys = {own.query: answers[text_key(own.query)] for own in lacking.values()}
    collection = from_pairs((), pool)._replace(queries=list(keys), relevant=[{}] * len(keys))
    rankings = dict(zip(keys, retrieve(collection), strict=True))
    texts = collection.texts_of(itertools.chain(*rankings.values()))
    for number, own in enumerate(lists):
        ranking = rankings[own.query] if number in lacking else ()
        wrong = [texts[found] for found in ranking if text_key(texts[found]) not in keys[own.query]]
        chosen = wrong if len(wrong) <= count else [wrong[place * len(wrong) // count] for place in range(count)]
        yield own._replace(documents=own.documents + chosen, labels=own.labels + [0] * len(chosen), mined=len(chosen))


def candidate_lists(collection: Collection, rankings: Rankings, by_bm25: Rankings, count: int) -> list[Candidates]:
    texts = collection.texts_of(number for ranking in rankings for number in ranking[:count])
    found = []
    for query, ranking, words, relevant in zip(collection.queries, rankings, by_bm25, collection.relevant, strict=True):
        documents = [texts[number] for number in ranking[:count]] or [""]
        labels = [float(number in relevant) for number in ranking[:count]] or [0.0]
        found.append(Candidates(query, documents, labels, ranking, words, relevant))
    return found


def score_reranking(lists: Sequence[Candidates], logits: Sequence[Sequence[float]]) -> Evaluation:
    """The scores with the candidates in the order of their logits, and the rest of a ranking after them as it was."""
    reranked = []
    for own, values in zip(lists, logits, strict=True):
        count = min(len(values), len(own.ranking))
        # Ties are broken by lot, or a model that gives all the same score would get the retriever's.
        order = sorted(range(count), key=lambda place: (-values[place], text_key(f"{place} {own.query}")))
        reranked.append([*(own.ranking[place] for place in order), *own.ranking[count:]])
    relevant = [own.relevant for own in lists]
    beside = {
        "retriever": score_each([own.ranking for own in lists], relevant),
        "bm25": score_each([own.by_bm25 for own in lists], relevant),
    }
    found = search_evaluation([own.query for own in lists], score_each(reranked, relevant), beside)
    at_random = np.mean([shuffled_ndcg(own.ranking[: len(own.documents)], own.relevant) for own in lists])
    return found._replace(guessing={"ndcg_at_10": 100 * float(at_random)})


class PairRows(RowExamples):
    """The rows of all lists, each an example by itself."""

    def source_sizes(self) -> np.ndarray:
        return np.bincount(self.column("row/source"))


class _Unlabelled(RowExamples):
    def load(self, ids: np.ndarray, length: int, epoch: int) -> Features:
        features = super().load(ids, length, epoch)
        return {name: features[name] for name in features.keys() & {"input_ids", "attention_mask", "token_type_ids"}}


class ListRows(GroupedRows):
    """The same rows, with each query's as one example."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, np.flatnonzero(np.diff(RowExamples(store).column("row/item"), prepend=-1)))
        self.texts = _Unlabelled(store)

    def members(self, ids: np.ndarray) -> Members:
        texts, rows, in_place = self.load_groups(ids)
        return Members(texts, {name: in_place(rows[name]) for name in ("label", "teacher") if name in rows})

    def row_hashes(self) -> np.ndarray:
        return self.rows.row_hashes()

    def describe(self) -> str:
        return self.rows.describe()
