"""Texts as they are stored: in groups to train on, or side by side to be scored."""

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from tfbert.data.groups import Members
from tfbert.data.store import Store
from tfbert.items.pairs import Pair
from tfbert.modeling.sentence_modules import SentenceModules
from tfbert.retrieval.collection import Collection, text_hashes, text_key
from tfbert.scoring.ranking import DEPTH, score_each
from tfbert.serving.embedding import Embedding
from tfbert.serving.predictor import describe_counts, in_requests
from tfbert.serving.texts import Texts
from tfbert.tasks.pairs import GroupedRows
from tfbert.tasks.rows import Counts, PerRow, Row, RowExamples
from tfbert.text import Tokenizer, as_tensor


class Framer(NamedTuple):
    """From texts to rows, by the steps that an export takes."""

    modules: SentenceModules
    tokenizer: Tokenizer
    max_length: int

    def texts(self, texts: Iterable[str], role: str, counts: Counts) -> list[Row]:
        """A row for each text. `role` is "query" or "document", and chooses the prompt."""
        pipeline = Embedding(self.modules.as_role(role))
        rows = []
        for request in in_requests([[text] for text in texts]):
            tokenized = Texts(as_tensor(text for [text] in request), self.tokenizer)
            framed, truncated = tf.nest.map_structure(np.asarray, pipeline.frame(self.max_length, tokenized))
            counts[f"texts clipped to {self.max_length} tokens"] += int(truncated.sum())
            for index, (ids, mask) in enumerate(zip(framed["input_ids"], framed["attention_mask"], strict=True)):
                row = {"input_ids": ids[mask > 0]}
                if not self.modules.include_prompt:
                    row["unpooled"] = framed["unpooled"][index] if "unpooled" in framed else 0
                rows.append(row)
        return rows

    def pairs(self, pairs: Sequence[Pair], counts: Counts) -> list[Row]:
        """A row for each text, in order, with its `place` in its pair."""
        texts = [(text, role) for pair in pairs for text, role in zip(pair.texts, roles_of(pair), strict=True)]
        framed = {
            wanted: iter(self.texts((text for text, role in texts if role == wanted), wanted, counts))
            for wanted in ("query", "document")
        }
        rows = []
        for pair in pairs:
            if pair.positive is None:
                counts["texts alone"] += 1
            else:
                counts["pairs" if pair.score is None else "scored pairs"] += 1
            counts["negatives"] += len(pair.negatives)
            for place, (text, role) in enumerate(zip(pair.texts, roles_of(pair), strict=True)):
                key = PerRow(np.frombuffer(text_key(text), "<i4"))
                own = {"place": place, "key": key, "score": float(pair.score or 0), "source": pair.source}
                rows.append(next(framed[role]) | own)
        return rows


def roles_of(pair: Pair) -> list[str]:
    """Each text's role. Neither text of a scored pair is the other's answer, so both are embedded alike."""
    if pair.positive is None:
        return ["document"]
    return ["query"] + ["document" if pair.score is None else "query"] * (len(pair.texts) - 1)


class _Encoded(RowExamples):
    """Texts as the encoder takes them, without the features that only the loss reads."""

    scored: np.ndarray | slice = slice(None)  # The held-out pairs or queries that count.

    def only(self, kept: np.ndarray) -> Self:
        some = copy.copy(self)
        some.scored = kept
        return some

    def load(self, ids: np.ndarray, length: int, epoch: int) -> dict[str, np.ndarray]:
        features = super().load(ids, length, epoch)
        return {name: features[name] for name in features.keys() & {"input_ids", "attention_mask", "unpooled"}}


class PairExamples(GroupedRows):
    """Pairs to train on, each a group of texts."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, np.flatnonzero(RowExamples(store).column("row/place") == 0))
        self.texts = _Encoded(store)
        self.has_several_scores = bool(np.ptp(self.rows.column("row/score")))

    def row_hashes(self) -> np.ndarray:
        """A hash for each query. A query stands for all its pairs, as it is what a search is scored by."""
        keys = _stored_hashes(self.rows)
        firsts = self.starts[self.sizes > 1]
        return keys[firsts] + keys[firsts + 1] if self.store.totals.get("scored pairs") else keys[firsts]

    def members(self, ids: np.ndarray) -> Members:
        texts, rows, in_place = self.load_groups(ids)
        numbers = np.unique(rows["key"].view(np.int64)[:, 0], return_inverse=True)[1]
        features = {"text": in_place(numbers.astype(np.int32) + 1)}
        if self.store.totals.get("scored pairs"):
            features["score"] = in_place(rows["score"])[:, 0]
        if "teacher_vector" in rows:
            features["teacher_vector"] = in_place(rows["teacher_vector"])
        return Members(texts, features)

    def describe(self) -> str:
        return _described(self.store.totals)


class ScoredPairs(_Encoded):
    """Held out: the two texts of each pair, one after the other."""

    def __init__(self, store: Store, scores: Sequence[float]) -> None:
        super().__init__(store)
        self.scores = scores

    def row_hashes(self) -> np.ndarray:
        return _stored_hashes(self).reshape(-1, 2).sum(1)

    def describe(self) -> str:
        return _described(self.store.totals)


class Searched(_Encoded):
    """Held out: a collection's documents."""

    def __init__(self, store: Store, queries: Store, collection: Collection) -> None:
        super().__init__(store)
        self.queries = _Encoded(queries)
        self.collection = collection
        self.bm25_scores = functools.cache(lambda: score_each(collection.by_bm25(DEPTH), collection.relevant))

    def row_hashes(self) -> np.ndarray:
        return text_hashes(self.collection.queries)

    def describe(self) -> str:
        counts = Counts({"queries": len(self.queries.store), "documents": len(self.store)})
        return _described(counts + Counts(self.store.totals) + Counts(self.queries.store.totals))


def _stored_hashes(texts: RowExamples) -> np.ndarray:
    return texts.column("row/key").view(np.uint64)[:, 0]


def _described(counts: Mapping[str, int]) -> str:
    return describe_counts(dict(sorted(counts.items(), key=lambda count: "clipped" in count[0])))
