"""From runs of token ids to the model's rows, in a graph. `tfbert.tasks.finetuning.rows` does this in NumPy."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import tensorflow as tf

from tfbert.text import Vocabulary

Tensors = Mapping[str, tf.Tensor]
# Positions that go through the model at once. It bounds the memory of a request, however many rows that has.
CHUNK_POSITIONS = 2**13


class Runs(NamedTuple):
    """Run i is `lengths[i]` of the `values`, from `starts[i]` on. Unlike a RaggedTensor's rows, runs may overlap."""

    values: tf.Tensor
    starts: tf.Tensor
    lengths: tf.Tensor

    @classmethod
    def of(cls, ragged: tf.RaggedTensor) -> Self:
        splits = tf.cast(ragged.row_splits, tf.int32)
        return cls(ragged.values, splits[:-1], splits[1:] - splits[:-1])

    def clipped(self, limit: tf.Tensor | int) -> Self:
        return self._replace(lengths=tf.minimum(self.lengths, limit))

    def part(self, runs: tf.Tensor, skipped: tf.Tensor, lengths: tf.Tensor) -> Self:
        """For each of `runs`, `lengths` values after the first `skipped`."""
        return self._replace(starts=tf.gather(self.starts, runs) + skipped, lengths=lengths)

    def ragged(self) -> tf.RaggedTensor:
        places = tf.ragged.range(self.starts, self.starts + self.lengths)
        return places.with_values(tf.gather(self.values, places.values))


class Windows(NamedTuple):
    """Windows over runs. The first three have an entry for each window, and the others for each run."""

    run: tf.Tensor
    start: tf.Tensor
    length: tf.Tensor
    first: tf.Tensor  # The number of its first window.
    count: tf.Tensor
    overlap: tf.Tensor
    stride: tf.Tensor

    @classmethod
    def over(cls, lengths: tf.Tensor, room: tf.Tensor | int, overlap: int) -> Self:
        room = room + tf.zeros_like(lengths)
        overlaps = tf.minimum(overlap, room // 2)
        stride = room - overlaps
        count = (tf.maximum(lengths - overlaps, 1) + stride - 1) // stride
        run, number = spread(count)
        start = number * tf.gather(stride, run)
        length = tf.minimum(tf.gather(room, run), tf.gather(lengths, run) - start)
        return cls(run, start, length, tf.cumsum(count, exclusive=True), count, overlaps, stride)

    def best_for(self, runs: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        """For tokens at `places` of `runs`, the windows in which they have the most context."""
        first, count, overlap, stride = (tf.gather(values, runs) for values in self[3:])
        return first + tf.clip_by_value((places - overlap // 2) // stride, 0, count - 1)


def spread(counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For groups of `counts` members: each member's group, and its number in that group."""
    numbers = tf.ragged.range(counts, row_splits_dtype=tf.int32)
    return tf.searchsorted(numbers.row_limits(), tf.range(tf.size(numbers.values)), side="right"), numbers.values


def framed(vocabulary: Vocabulary, first: Runs, second: Runs | None = None) -> dict[str, tf.Tensor]:
    """The model's inputs, padded to their longest: [CLS] first [SEP], and second [SEP] for a pair."""
    middle = first.lengths[:, None] + 1
    last = middle if second is None else middle + second.lengths[:, None] + 1
    place = tf.range(tf.maximum(tf.reduce_max(last), 1) + 1)[None]

    def laid_out(runs: Runs, after: tf.Tensor | int) -> tf.Tensor:
        places = tf.clip_by_value(runs.starts[:, None] + place - after - 1, 0, tf.size(runs.values))
        return tf.gather(tf.pad(runs.values, [[0, 1]]), places)

    ids = laid_out(first, 0)
    if second is not None:
        ids = tf.where(place > middle, laid_out(second, middle), ids)
    ids = tf.where((place == middle) | (place == last), vocabulary.sep_id, ids)
    ids = tf.where(place == 0, vocabulary.cls_id, ids)
    return {
        "input_ids": tf.where(place <= last, ids, vocabulary.pad_id),
        "attention_mask": tf.cast(place <= last, tf.int32),
        "token_type_ids": tf.cast((place > middle) & (place <= last), tf.int32),
    }


def in_chunks(function: Callable[[Tensors], Tensors], rows: Tensors, empty: Tensors) -> dict[str, tf.Tensor]:
    """Applies `function` to the rows, longest first, in chunks that are each padded to their own longest row.

    Args:
        function: Takes some rows, and gives tensors with a row for each.
        rows: From `framed`, with any further tensors of shape [rows].
        empty: For each of the function's results, zeros in the shape of one row. Narrower results are padded to it.
    """
    lengths = tf.reduce_sum(rows["attention_mask"], 1)
    count = tf.size(lengths)
    order = tf.math.top_k(lengths, count).indices

    def next_chunk(done: tf.Tensor, results: Tensors) -> tuple[tf.Tensor, Tensors]:
        longest = lengths[order[done]]
        chosen = order[done : done + tf.maximum(CHUNK_POSITIONS // longest, 1)]
        chunk = {name: tf.gather(values, chosen) for name, values in rows.items()}
        found = function({name: x[:, :longest] if x.shape.rank == 2 else x for name, x in chunk.items()})
        filled = {}
        for name, so_far in results.items():
            missing = tf.pad(tf.shape(so_far)[1:] - tf.shape(found[name])[1:], [[1, 0]])
            padded = tf.pad(found[name], tf.stack([0 * missing, missing], 1))
            filled[name] = tf.ensure_shape(tf.tensor_scatter_nd_update(so_far, chosen[:, None], padded), so_far.shape)
        return done + tf.size(chosen), filled

    zeros = {
        name: tf.ensure_shape(tf.zeros(tf.concat([[count], tf.shape(row)], 0), row.dtype), [None, *row.shape])
        for name, row in empty.items()
    }
    return tf.while_loop(lambda done, _: done < count, next_chunk, (0, zeros), parallel_iterations=1)[1]
