"""Rows: single sequences with their labels, as they are stored and batched."""

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tfbert.data.examples import Features, StoredExamples
from tfbert.data.store import Shard, Store
from tfbert.serving.predictor import describe_counts
from tfbert.text import Vocabulary

# A value for each token (arrays, as long as "input_ids"), or one for the whole row. Integers become int32.
Row = dict[str, Any]
Counts = collections.Counter[str]
ROW_HASH = "row_hash"  # In the first row of an item. It is stored, but is no feature.


class PerRow(NamedTuple):
    """Marks an array that is of a whole row, and as long in every row."""

    values: np.ndarray


def framed(vocabulary: Vocabulary, first: Sequence[int], second: Sequence[int] | None = None) -> Row:
    """A text's ids, or a pair's, with the special tokens around them."""
    template = vocabulary.template
    gap = [0] * len(template.between)
    ids = np.pad([*first, *([] if second is None else [*gap, *second])], (template.first_start, len(template.after)))
    row = template.frame(ids.astype(int), np.arange(len(ids)), len(first), -1 if second is None else len(second))
    return {name: row[name] for name in ("input_ids", "token_type_ids")}


def _stored(values: Any) -> np.ndarray:
    array = np.asarray(values)
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32)


def to_shard(rows: Sequence[Row], totals: Mapping[str, int]) -> Shard:
    lengths = _stored([len(row["input_ids"]) for row in rows])
    arrays = {"lengths": lengths, "starts": np.cumsum(lengths, dtype=np.int64) - lengths}
    if hashes := [row[ROW_HASH] for row in rows if ROW_HASH in row]:
        arrays[ROW_HASH] = np.array(hashes, np.uint64).view(np.int64)
    for name, value in rows[0].items():
        if name == ROW_HASH:
            continue
        column = [row[name] for row in rows]
        if isinstance(value, PerRow):
            arrays[f"row/{name}"] = _stored([marked.values for marked in column])
            continue
        if np.ndim(value) and not np.array_equal([*map(len, column)], lengths):
            raise ValueError(f"{name!r} must be one number for each row, or one for each of its tokens.")
        arrays |= (
            {f"token/{name}": _stored(np.concatenate(column))} if np.ndim(value) else {f"row/{name}": _stored(column)}
        )
    return Shard(arrays, totals)


def to_features(arrays: Mapping[str, np.ndarray], indices: np.ndarray, length: int) -> Features:
    """Some rows of a shard, padded with zeros."""
    real = np.arange(length) < arrays["lengths"][indices, None]
    places = arrays["starts"][indices, None] + np.arange(length)
    features = {"attention_mask": real.astype(np.int32)}
    for key, values in arrays.items():
        kind, _, name = key.partition("/")
        if name:
            features[name] = values.take(places, mode="clip") * real if kind == "token" else values[indices]
    return features


class RowExamples(StoredExamples):
    """`items` gives the items from which the rows were made."""

    def __init__(self, store: Store, items: Callable[[], Iterable[Any]]) -> None:
        super().__init__(store)
        self.items = items
        self._stored_ids: np.ndarray | None = None  # Where it has only some of the store's rows.

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([shard.get(name, np.zeros(0, np.int64)).copy() for shard in self.store.shards()])

    def row_hashes(self) -> np.ndarray:
        return self.column(ROW_HASH).view(np.uint64)

    def only(self, kept: np.ndarray) -> Self:
        some = copy.copy(self)
        some._stored_ids = stored = np.flatnonzero(kept[self.column("row/item")])
        some.items = lambda: itertools.compress(self.items(), kept)
        some.lengths = lambda ids: self.store.lengths(stored[ids])
        some.histogram = np.bincount(self.store.lengths(stored))
        return some

    def load(self, ids: np.ndarray, length: int, epoch: int) -> Features:
        ids = ids if self._stored_ids is None else self._stored_ids[ids]
        shapes = to_features(self.store.shard(0), ids[:0], length)
        features = {name: np.zeros((len(ids), *empty.shape[1:]), empty.dtype) for name, empty in shapes.items()}
        for number, rows, indices in self.store.by_shard(ids):
            for name, values in to_features(self.store.shard(number), indices, length).items():
                features[name][rows] = values
        return features

    def describe(self) -> str:
        return describe_counts({**self.store.totals, "sequences": len(self.store)})


class ListedExamples:
    """`tfbert.data.Examples` that are kept in memory.

    A row is a dict as `framed` makes it, with labels added: numbers, or arrays that have one for each token.
    """

    def __init__(self, rows: Sequence[Row]) -> None:
        self._arrays = to_shard(rows, {}).arrays
        self.histogram = np.bincount(self._arrays["lengths"])

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        return self._arrays["lengths"][ids]

    def load(self, ids: np.ndarray, length: int, epoch: int) -> Features:
        return to_features(self._arrays, ids, length)
