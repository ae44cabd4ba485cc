"""Rows: single sequences with their labels, as a pipeline frames them and as they are stored and batched."""

import collections
import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from tfbert.data.examples import Features, StoredExamples
from tfbert.data.store import Shard, Store
from tfbert.serving.pipeline import Pipeline, by_item
from tfbert.serving.predictor import describe_counts, in_requests
from tfbert.serving.texts import Texts
from tfbert.text import Tokenizer, Vocabulary, as_tensor

Row = dict[str, Any]  # Each value is a number, or an array with one for each token. Integers become int32.
Counts = collections.Counter[str]  # What to tell the user of the data, such as how many texts were clipped.
ROW_HASH = "row_hash"  # The first row of an item has the hash of its texts. It is stored, but is no feature.


class PerRow(NamedTuple):
    """Marks an array that belongs to a whole row rather than to its tokens, and is as long in every row."""

    values: np.ndarray


def framed(vocabulary: Vocabulary, first: Sequence[int], second: Sequence[int] | None = None) -> Row:
    """The row for a text's token ids, or a pair's, with the special tokens around them."""
    template = vocabulary.template
    ids = list(first) if second is None else [*first, *[0] * len(template.between), *second]
    padded = np.pad(ids, (template.first_start, len(template.after))).astype(int)
    row = template.frame(padded, np.arange(len(padded)), len(first), -1 if second is None else len(second))
    return {name: row[name] for name in ("input_ids", "token_type_ids")}


def frame_items(
    pipeline: Pipeline, items: Sequence[Sequence[str]], tokenizer: Tokenizer, max_length: int, counts: Counts
) -> list[list[Row]]:
    """For each item's texts, the unpadded rows that the pipeline makes of them."""
    rows_by_item = []
    for request in in_requests(items):
        texts = [Texts(as_tensor(column), tokenizer) for column in zip(*request, strict=True)]
        padded, truncated = tf.nest.map_structure(np.asarray, pipeline.frame(max_length, *texts))
        lengths = padded.pop("attention_mask").sum(1)
        sizes = np.bincount(padded.pop("item"))
        counts.update(pipeline.count(max_length, len(texts), {"truncated": truncated, "rows": sizes}))
        rows = (
            {name: values[index, :length] if values.ndim > 1 else values[index] for name, values in padded.items()}
            for index, length in enumerate(lengths)
        )
        rows_by_item += [list(itertools.islice(rows, size)) for size in sizes]
    return rows_by_item


def reduce_rows(pipeline: Pipeline, batch: Features, logits: np.ndarray) -> list[Any]:
    """For each row of a batch, the little that the pipeline keeps of its logits."""
    reduced = pipeline.reduce(tf.nest.map_structure(tf.constant, batch), tf.constant(logits))
    columns = [np.asarray(column) for column in tf.nest.flatten(reduced)]
    return [tf.nest.pack_sequence_as(reduced, row) for row in zip(*columns, strict=True)]


def decode_items(pipeline: Pipeline, reduced: Sequence[Sequence[Any]]) -> list[dict[str, Any]]:
    """The pipeline's answer for each item, from what `reduce_rows` has kept of the item's rows."""
    rows = tf.nest.map_structure(_stacked, *itertools.chain.from_iterable(reduced))
    owners = np.repeat(np.arange(len(reduced), dtype=np.int32), [len(own) for own in reduced])
    return by_item(pipeline.decode(rows, tf.constant(owners), len(reduced)))


def _stacked(*rows: np.ndarray) -> tf.Tensor:
    """One tensor of rows from batches of different lengths, padded with zeros."""
    shape = [max(sizes) for sizes in zip(*(row.shape for row in rows), strict=True)]
    stacked = np.zeros((len(rows), *shape), rows[0].dtype)
    for index, row in enumerate(rows):
        stacked[index, ...][tuple(map(slice, row.shape))] = row
    return tf.constant(stacked)


def to_shard(rows: Sequence[Row], totals: Mapping[str, int]) -> Shard:
    """Rows as a store keeps them: `token/NAME` holds all rows' tokens end to end, and `row/NAME` an entry a row."""
    lengths = _stored([len(row["input_ids"]) for row in rows])
    arrays = {"lengths": lengths, "starts": np.cumsum(lengths, dtype=np.int64) - lengths}
    if hashes := [row[ROW_HASH] for row in rows if ROW_HASH in row]:
        arrays[ROW_HASH] = np.array(hashes, np.uint64).view(np.int64)
    for name, first in rows[0].items():
        if name == ROW_HASH:
            continue
        column = [row[name] for row in rows]
        if isinstance(first, PerRow):
            arrays[f"row/{name}"] = _stored([marked.values for marked in column])
        elif not np.ndim(first):
            arrays[f"row/{name}"] = _stored(column)
        elif np.array_equal([len(values) for values in column], lengths):
            arrays[f"token/{name}"] = _stored(np.concatenate(column))
        else:
            raise ValueError(f"{name!r} must be one number for each row, or one for each of its tokens.")
    return Shard(arrays, totals)


def _stored(values: Any) -> np.ndarray:
    array = np.asarray(values)
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32)


def to_features(arrays: Mapping[str, np.ndarray], indices: np.ndarray, length: int) -> Features:
    """Some rows of a shard, padded with zeros."""
    is_real = np.arange(length) < arrays["lengths"][indices, None]
    places = arrays["starts"][indices, None] + np.arange(length)
    features = {"attention_mask": is_real.astype(np.int32)}
    for key, values in arrays.items():
        kind, _, name = key.partition("/")
        if name:
            features[name] = values.take(places, mode="clip") * is_real if kind == "token" else values[indices]
    return features


class RowExamples(StoredExamples):
    """The rows of a store. Held-out ones also have the `items` from which they were made, to be scored against."""

    def __init__(self, store: Store, items: Sequence[Any] = ()) -> None:
        super().__init__(store)
        self.items = items
        self._stored_ids: np.ndarray | None = None  # Set where it has only some of the store's rows.

    def column(self, name: str) -> np.ndarray:
        """One array of all shards together."""
        return np.concatenate([shard.get(name, np.zeros(0, np.int64)).copy() for shard in self.store.shards()])

    def row_hashes(self) -> np.ndarray:
        return self.column(ROW_HASH).view(np.uint64)

    def only(self, kept: np.ndarray) -> Self:
        some = self._with_rows(np.flatnonzero(kept[self.column("row/item")]))
        some.items = list(itertools.compress(self.items, kept))
        return some

    def sample(self, count: int) -> Self:
        """At most so many of its rows, drawn at random, and the same at every call."""
        ids = np.arange(len(self.store)) if self._stored_ids is None else self._stored_ids
        if len(ids) <= count:
            return self
        return self._with_rows(np.sort(np.random.default_rng(0).choice(ids, count, replace=False)))

    def _with_rows(self, stored_ids: np.ndarray) -> Self:
        some = copy.copy(self)
        some._stored_ids = stored_ids
        some.lengths = lambda ids: self.store.lengths(stored_ids[ids])
        some.histogram = np.bincount(self.store.lengths(stored_ids))
        return some

    def load(self, ids: np.ndarray, length: int, epoch: int) -> Features:
        if self._stored_ids is not None:
            ids = self._stored_ids[ids]
        no_rows = to_features(self.store.shard(0), ids[:0], length)
        features = {name: np.zeros((len(ids), *empty.shape[1:]), empty.dtype) for name, empty in no_rows.items()}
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
