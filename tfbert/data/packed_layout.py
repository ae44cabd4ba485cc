"""Packed micro-batches.

The features are those of padding, so a head needs to know nothing of packing. Three more, in which -1 is an empty
place, tell the encoder which positions to compute:

    packed_tokens [tokens]       the real tokens in one run, as indices into [examples x length]
    packed_rows   [rows, length] the same tokens for attention, several sequences to a row, as indices into that run
    packed_slots  [slots]        for examples with `slot_weights`, the used slots, as indices into [examples x slots]
"""

import bisect
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfbert import hashing
from tfbert.data.buckets import Buckets
from tfbert.data.examples import Examples, Features
from tfbert.data.layout import Division, Layout, spread
from tfbert.data.plan import PlannedBatch

# In standard deviations from the mean need. Sizes lie closest where needs are most frequent, and an update that needs
# more than the largest is split further.
_SPACING = statistics.NormalDist(0.1, 1.3)
_LARGEST = 3.0


class _Size(NamedTuple):
    """The shape of a micro-batch."""

    tokens: int
    rows: int
    slots: int

    def holds(self, need: np.ndarray) -> bool:
        return bool(np.all(need <= np.array(self)))


class PackedLayout(Layout):
    """Ranks, and a rank's micro-batches, get equal numbers of tokens. Each update takes the smallest shape it fits."""

    def __init__(self, examples: Examples, buckets: Buckets, division: Division) -> None:
        super().__init__(examples, buckets, division.ranks)
        self._shape_price = division.shape_price
        self._width = buckets.keys[-1]
        self._slot_weights = getattr(examples, "slot_weights", None)
        self._trials = list(self._draw_shares())
        share = math.ceil(buckets.batch_sizes[0] / self.ranks)
        if isinstance(division.accumulate, int):
            self._choose_sizes(division.accumulate, share)
        else:
            count = min(math.ceil(np.mean([lengths.sum() for lengths in self._trials]) / division.budget), share)
            self._choose_sizes(count, share)
            while self._sizes[-1].tokens > division.budget and count < share:
                count = min(math.ceil(count * self._sizes[-1].tokens / division.budget), share)
                self._choose_sizes(count, share)
        self.shapes = len(self._sizes)
        self.longest_rows = self._sizes[-1].tokens // self._width

    def _draw_shares(self) -> Iterator[np.ndarray]:
        """The lengths in one rank's share of made-up updates. They are the same on every rank and at every start."""
        below = np.cumsum(self.examples.histogram)
        total = min(self.buckets.batch_sizes[0], int(below[-1]))
        for trial in range(int(np.clip(2**14 * self.ranks // total, 8, 128))):
            drawn = hashing.permute(np.arange(total), int(below[-1]), hashing.Purpose.SHUFFLE, trial)
            lengths = np.searchsorted(below, drawn, side="right")
            yield lengths[partition(lengths, self.ranks) == trial % min(self.ranks, total)]

    def _choose_sizes(self, micro_batches: int, share: int) -> None:
        """Chooses the shapes for a rank's `share` of examples in so many micro-batches, by what the trials need."""
        self.micro_batches = micro_batches
        self._examples = math.ceil(share / micro_batches)
        self._needs = np.array([self._need(lengths, np.zeros_like(lengths), micro_batches) for lengths in self._trials])
        tokens, rows, _ = self._needs.T
        rows_a_token = np.percentile(rows / tokens, 90)
        slots_a_token, most_slots = self._slot_use()
        unit = 8 * max(round(tokens.mean() / 1024), 1)  # Shapes that differ by less than 1% are not worth compiling.
        shapes = self.buckets.packed_shapes
        if self._shape_price:  # With n shapes, about _LARGEST / n standard deviations are padding.
            earned = math.sqrt(_LARGEST * tokens.std() * micro_batches / self._shape_price)
            shapes = int(np.clip(round(earned), 1, shapes))
        deviations = np.minimum([*(_SPACING.inv_cdf(index / shapes) for index in range(1, shapes)), _LARGEST], _LARGEST)
        wanted = tokens.mean() + tokens.std() * deviations
        wanted = np.minimum(np.ceil(np.maximum(wanted, 1) / unit) * unit, self._examples * self._width)
        self._sizes = [
            _Size(
                size,
                min(math.ceil(size * rows_a_token), self._examples),
                min(math.ceil(size * slots_a_token + math.sqrt(self._examples)), self._examples * most_slots),
            )
            for size in np.unique(wanted).astype(int).tolist()
        ]
        self._sizes[-1] = _Size(*map(max, self._sizes[-1], (self._width, 1, most_slots)))  # Any one example fits.

    def _slot_use(self) -> tuple[float, int]:
        """Used slots for each token, in a sample, and the slots of an example."""
        if not self._slot_weights:
            return 0.0, 0
        count = sum(self.buckets.counts)
        sample = hashing.permute(np.arange(min(count, 512)), count, hashing.Purpose.SHUFFLE, 0)
        weights = self.examples.load(sample, self._width, 0)[self._slot_weights]
        return np.count_nonzero(weights) / int(self.examples.lengths(sample).sum()), weights.shape[1]

    def _need(self, lengths: np.ndarray, slots: np.ndarray, micro_batches: int) -> np.ndarray:
        """The most tokens, rows and slots in any of the micro-batches."""
        parts = partition(lengths, micro_batches)
        rows = max(fit_into_rows(lengths[parts == part], self._width)[1] for part in range(micro_batches))
        return np.array([np.bincount(parts, lengths, 1).max(), rows, np.bincount(parts, slots, 1).max()])

    def share(self, batch: PlannedBatch, rank: int, progress: float = 0) -> Features:
        lengths = self.examples.lengths(batch.ids)
        mine = partition(lengths, self.ranks) == rank
        features = self._load(batch.ids[mine], self._width, batch.epoch, progress)
        lengths = lengths[mine]
        slots = np.count_nonzero(features[self._slot_weights], 1) if self._slot_weights else np.zeros_like(lengths)
        count = math.ceil(self.micro_batches * len(batch.ids) / self.buckets.batch_sizes[0])
        while not self._sizes[-1].holds(need := self._need(lengths, slots, count)):
            count += 1
        return self._pack(features, lengths, count, next(size for size in self._sizes if size.holds(need)))

    def _pack(self, features: Features, lengths: np.ndarray, count: int, size: _Size) -> Features:
        parts = partition(lengths, count)
        places = np.zeros(len(lengths), np.int64)
        tokens = np.full((count, size.tokens), -1, np.int32)
        slots = np.full((count, size.slots), -1, np.int32)
        rows = np.full((count, size.rows * self._width), -1, np.int32)
        for part in range(count):
            members = np.flatnonzero(parts == part)
            places[members] = part * self._examples + np.arange(len(members))
            example, position = np.nonzero(np.arange(self._width) < lengths[members, None])
            tokens[part, : len(example)] = example * self._width + position
            rows[part, fit_into_rows(lengths[members], self._width)[0][example] + position] = np.arange(len(example))
            if self._slot_weights:
                used = np.flatnonzero(features[self._slot_weights][members])
                slots[part, : len(used)] = used
        packed = {"packed_tokens": tokens, "packed_rows": rows.reshape(count, size.rows, self._width)}
        if self._slot_weights:
            packed["packed_slots"] = slots
        return spread(features, places, count, self._examples) | packed

    def blanks(self) -> list[Features]:
        none = np.zeros(0, np.int64)
        features = self._load(none, self._width, 0)
        extremes = [(self.micro_batches, self._sizes[-1]), (self.micro_batches + 1, self._sizes[0])]
        return [self._pack(features, none, count, size) for count, size in extremes]

    def padding_fraction(self) -> float:
        """The share of positions that hold no token, estimated from the trials."""
        chosen = [next((size for size in self._sizes if size.holds(need)), self._sizes[-1]) for need in self._needs]
        positions = self.micro_batches * sum(size.tokens for size in chosen)
        return max(1 - sum(int(lengths.sum()) for lengths in self._trials) / positions, 0.0)

    def describe(self) -> str:
        sizes = ", ".join(str(size.tokens) for size in self._sizes)
        return (
            f"Packed into micro-batches of {sizes} tokens. "
            f"{self.buckets.describe_epoch()}; about {self.padding_fraction():.1%} is padding."
        )


def partition(lengths: np.ndarray, parts: int) -> np.ndarray:
    """The part that each sequence goes to, so that all get equally many, and nearly equal numbers of tokens.

    They are assigned from the longest down, in a round robin that turns back at each end.
    """
    turn, place = np.divmod(np.arange(len(lengths)), parts)
    assigned = np.empty(len(lengths), np.int64)
    assigned[np.argsort(-lengths, kind="stable")] = np.where(turn % 2, parts - 1 - place, place)
    return assigned


def fit_into_rows(lengths: np.ndarray, width: int) -> tuple[np.ndarray, int]:
    """Where each sequence starts, as row x width + column, and the number of rows.

    From the longest down, each goes into the fullest row that has room for it.
    """
    starts = np.zeros(len(lengths), np.int64)
    gaps: list[tuple[int, int]] = []  # (room, row), ascending.
    rows = 0
    for index in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[index])
        place = bisect.bisect_left(gaps, (length, 0))
        room, row = gaps.pop(place) if place < len(gaps) else (width, rows)
        rows = max(rows, row + 1)
        starts[index] = (row + 1) * width - room
        bisect.insort(gaps, (room - length, row))
    return starts, rows
