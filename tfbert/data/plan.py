"""Which examples make up each update.

The plan depends on the lengths, the seed and the total batch size alone, so every rank works out the same one
without talking to the others. An epoch is one shuffled stream of (id, length) through `bucket_by_sequence_length`.
It is worked out a window at a time: what the buckets hold at a window's end goes into the next one first.
The pipeline takes some 30 microseconds for an element, so an element is a run of sequences of one bucket.
"""

import bisect
import collections
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbert import hashing
from tfbert.data.buckets import Buckets
from tfbert.data.mixture import take_turns

WINDOW = 4096
RUNS_IN_BATCH = 8  # The batches are the same for any number.


class Cursor(NamedTuple):
    """The start of a window: all that is needed to go on from there."""

    step: int  # Updates before it.
    epoch: int
    offset: int  # Examples of this epoch before it.
    waiting: list[int]  # Ids that the buckets held.


class PlannedBatch(NamedTuple):
    """The examples of one update, over all ranks."""

    epoch: int
    bucket: int
    ids: np.ndarray


class Plan:
    """The endless sequence of batches of a run.

    Args:
        lengths: Gives the lengths of example ids.
        buckets: The buckets of those examples.
        seed: Decides the order. None keeps the examples' own, for evaluation.
        shuffled: Gives the ids at some positions of an epoch, for a seed and that epoch. By default any order is as
            likely as any other.
    """

    def __init__(
        self,
        lengths: Callable[[np.ndarray], np.ndarray],
        buckets: Buckets,
        seed: int | None,
        shuffled: Callable[[np.ndarray, int, int], np.ndarray] | None = None,
    ) -> None:
        self.buckets = buckets
        self._lengths = lengths
        self._seed = seed
        self._size = sum(buckets.counts)
        self._shuffled = shuffled or self._permuted
        self._window = max(WINDOW, 2 * sum(buckets.batch_sizes))
        # Reading runs ahead of training, so a checkpoint may ask for a window that has been left behind.
        self._recent: collections.deque[Cursor] = collections.deque(maxlen=16)
        self._runs_in_batch = [min(size, RUNS_IN_BATCH) for size in buckets.batch_sizes]

    def cursor(self, step: int) -> Cursor:
        """The nearest known point from which the update after `step` finished ones can be reached."""
        return max([self._epoch_start(step), *(cursor for cursor in tuple(self._recent) if cursor.step <= step)])

    def _epoch_start(self, step: int) -> Cursor:
        epoch = step // self.buckets.steps_per_epoch
        return Cursor(epoch * self.buckets.steps_per_epoch, epoch, 0, [])

    def batches(self, step: int = 0, cursor: Cursor | None = None) -> Iterator[PlannedBatch]:
        """The batches that follow `step` finished updates. A cursor saves planning the epoch from its start."""
        cursor = cursor or self.cursor(step)
        return itertools.islice(self._from(cursor), step - cursor.step, None)

    def _from(self, cursor: Cursor) -> Iterator[PlannedBatch]:
        """While one window's batches are taken, another thread plans the next window."""
        planner = ThreadPoolExecutor(1, "planner")
        try:
            batches, following = self._plan_window(cursor)
            while True:
                self._recent.append(cursor)
                cursor = following
                ahead = planner.submit(self._plan_window, cursor)
                yield from batches
                batches, following = ahead.result()
        finally:
            planner.shutdown(wait=False)

    def _plan_window(self, cursor: Cursor) -> tuple[list[PlannedBatch], Cursor]:
        """A window's batches, and the start of the next window."""
        step, epoch, offset, waiting = cursor
        end = min(offset + self._window, self._size)
        ids = np.arange(offset, end)
        if self._seed is not None:
            ids = self._shuffled(ids, self._seed, epoch)
        batches, leftovers = self._fill_buckets(np.concatenate([np.array(waiting, np.int64), ids]), epoch)
        if end < self._size:
            return batches, Cursor(step + len(batches), epoch, end, leftovers.tolist())
        batches += self._join(leftovers, epoch)
        return batches, Cursor(step + len(batches), epoch + 1, 0, [])

    def _permuted(self, positions: np.ndarray, seed: int, epoch: int) -> np.ndarray:
        return hashing.permute(positions, self._size, hashing.Purpose.SHUFFLE, seed, epoch)

    def _fill_buckets(self, ids: np.ndarray, epoch: int) -> tuple[list[PlannedBatch], np.ndarray]:
        """The full batches, and the ids that are left over, from the longest bucket down."""
        if self.buckets.mixed or len(self.buckets.keys) == 1:  # There is nothing to sort, and NumPy is quicker.
            size = self.buckets.batch_sizes[0]
            whole = len(ids) - len(ids) % size
            return [self._mixed(members, epoch) for members in ids[:whole].reshape(-1, size)], ids[whole:]
        lengths = self._lengths(ids)
        runs = self._runs(lengths)
        with tf.device("CPU:0"):
            grouped, sizes = self._group(tf.constant(np.array([lengths[run[-1]] for run in runs], np.int32)))
        full = []
        partial = {}
        for numbers in np.split(grouped.numpy(), np.cumsum(sizes.numpy())[:-1]):
            places = np.concatenate([runs[number] for number in numbers])
            bucket = bisect.bisect_left(self.buckets.keys, lengths[places[0]])
            if len(places) == self.buckets.batch_sizes[bucket]:
                full.append(PlannedBatch(epoch, bucket, ids[places]))
            else:
                partial[bucket] = ids[places]
        return full, np.concatenate([ids[:0], *(partial[bucket] for bucket in sorted(partial, reverse=True))])

    def _runs(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Cuts each bucket's part of a stream into runs, as places in the stream. A batch is a whole number of runs.

        A run takes the turn of its last member, so batches fill in the same order as they would one by one.
        """
        buckets = np.searchsorted(self.buckets.keys, lengths)
        runs = []
        for bucket, (size, count) in enumerate(zip(self.buckets.batch_sizes, self._runs_in_batch, strict=True)):
            places = np.flatnonzero(buckets == bucket)
            if len(places):
                ends = np.arange(1, len(places) * count // size + 2) * size // count
                runs += np.split(places, ends[ends < len(places)])
        return sorted(runs, key=lambda run: run[-1])

    @functools.cached_property
    def _group(self) -> Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
        """A concrete function, as TensorFlow would take a few plans' first calls for retracing, and warn of it."""
        return tf.function(self._group_by_length, autograph=False).get_concrete_function(tf.TensorSpec([None], "int32"))

    def _group_by_length(self, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """From a length for each run: the runs' numbers in the order of their batches, and how many each batch has."""
        count = tf.size(lengths, tf.int64)
        batches = tf.data.Dataset.from_tensor_slices((tf.range(count), lengths)).bucket_by_sequence_length(
            lambda _, length: length,
            bucket_boundaries=[key + 1 for key in self.buckets.keys[:-1]],  # TensorFlow's boundaries are exclusive.
            bucket_batch_sizes=self._runs_in_batch,
            no_padding=True,
        )
        ragged = batches.map(lambda numbers, _: numbers).ragged_batch(count).get_single_element()
        return ragged.values, ragged.row_lengths()

    def _mixed(self, ids: np.ndarray, epoch: int) -> PlannedBatch:
        """A batch of any lengths, in the bucket of its longest member."""
        keys = self.buckets.keys
        bucket = bisect.bisect_left(keys, self._lengths(ids).max()) if len(keys) > 1 else 0
        return PlannedBatch(epoch, bucket, ids)

    def _join(self, leftovers: np.ndarray, epoch: int) -> list[PlannedBatch]:
        """The batches that are made of what the buckets still hold at the end of an epoch."""
        if self.buckets.mixed:
            return [self._mixed(leftovers, epoch)] if len(leftovers) else []
        batches = []
        for bucket, size in self.buckets.joined:
            batches.append(PlannedBatch(epoch, bucket, leftovers[:size]))
            leftovers = leftovers[size:]
        if self._seed is not None:  # They come sorted by length. The last stays last, as it may be short.
            order = np.argsort(hashing.bits(hashing.Purpose.JOIN, self._seed, epoch, np.arange(len(batches[:-1]))))
            batches[:-1] = [batches[index] for index in order]
        return batches


class StreamPlan(Plan):
    """The batches of an endless stream of ids, which has no epochs. The first follows `start` finished updates."""

    def __init__(self, lengths: Callable[[np.ndarray], np.ndarray], buckets: Buckets, start: int) -> None:
        super().__init__(lengths, buckets, seed=None)
        self._size = sys.maxsize
        self._start = start

    def _epoch_start(self, step: int) -> Cursor:
        return Cursor(self._start, 0, 0, [])


class TurnPlan(Plan):
    """Packed batches that each come from one source. The sources take turns by their weights, in epochs of their own.

    The ids number the examples of one source after those of another, and `sizes` says how many each has.
    """

    def __init__(
        self,
        lengths: Callable[[np.ndarray], np.ndarray],
        buckets: Buckets,
        seed: int,
        sizes: Sequence[int],
        weights: Sequence[float],
    ) -> None:
        super().__init__(lengths, buckets, seed)
        self._sizes = sizes
        self._weights = np.array(weights)

    def batches(self, step: int = 0, cursor: Cursor | None = None) -> Iterator[PlannedBatch]:
        assert self._seed is not None
        for done in itertools.count(step):
            [source], [turn] = take_turns(np.array([done]), self._weights)
            size = self._sizes[source]
            in_epoch = -(-size // self.buckets.batch_sizes[0])
            epoch, place = divmod(int(turn), in_epoch)
            places = np.arange(place * size // in_epoch, (place + 1) * size // in_epoch)  # None is much shorter.
            ids = hashing.permute(places, size, hashing.Purpose.SHUFFLE, self._seed, epoch)
            yield self._mixed(sum(self._sizes[:source]) + ids, epoch)
