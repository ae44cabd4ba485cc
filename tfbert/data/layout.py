"""How a planned batch becomes one rank's micro-batches, padded or packed. That decides speed, and never the result."""

import abc
import bisect
import math
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfbert import hashing
from tfbert.data import mixture
from tfbert.data.buckets import Buckets
from tfbert.data.examples import Examples, Features
from tfbert.data.plan import PlannedBatch

# In standard deviations from the mean need. Sizes lie closest where needs are most frequent, and an update that needs
# more than the largest is split further.
_SPACING = statistics.NormalDist(0.1, 1.3)
_LARGEST = 3.0


class Division(NamedTuple):
    """How an update is to be divided."""

    ranks: int
    accumulate: int | str  # The micro-batches of a rank, or "auto" for the fewest that keep to the budget.
    budget: int  # The most positions in a micro-batch.
    shape_price: float  # The positions by which a further shape must cut a rank's mean padding. 0 allows all shapes.


class Layout(abc.ABC):
    """Turns each planned batch into a rank's share: features of the shape [micro-batches, ...].

    It adds the feature `example_id`, which is -1 in filler rows.

    Attributes:
        micro_batches: How many a rank has in an update of the largest shape.
        shapes: How many shapes a micro-batch can have.
        longest_rows: Rows of the greatest length that fit where the largest shape does.
    """

    micro_batches: int
    shapes: int
    longest_rows: int

    def __init__(self, examples: Examples, buckets: Buckets, ranks: int) -> None:
        self.examples = examples
        self.buckets = buckets
        self.ranks = ranks

    @abc.abstractmethod
    def share(self, batch: PlannedBatch, rank: int, progress: float = 0) -> Features:
        """A rank's micro-batches of one update. `progress` goes to examples that can be `decayed`."""

    @abc.abstractmethod
    def blanks(self) -> list[Features]:
        """Shares with no example in them, the largest first. A size is fixed if it is the same in all of them."""

    def largest(self) -> list[Features]:
        """The blanks that may need the most memory."""
        return self.blanks()[:1]

    @abc.abstractmethod
    def padding_fraction(self) -> float:
        """The share of an epoch's positions that hold no token."""

    @abc.abstractmethod
    def describe(self) -> str: ...

    def _load(self, ids: np.ndarray, length: int, epoch: int, progress: float = 0) -> Features:
        examples = self.examples.decayed(progress) if hasattr(self.examples, "decayed") else self.examples
        return examples.load(ids, length, epoch) | {"example_id": ids}


def spread(features: Features, places: np.ndarray, micro_batches: int, rows: int) -> Features:
    """Puts each example at its place, micro-batch x rows + row, and fills the other rows."""
    result = {}
    for name, values in features.items():
        filled = np.full((micro_batches * rows, *values.shape[1:]), -1 if name == "example_id" else 0, values.dtype)
        filled[places] = values
        result[name] = filled.reshape(micro_batches, rows, *values.shape[1:])
    return result


class PaddedLayout(Layout):
    """A row for each example, padded to its bucket's key. Shapes depend on the bucket alone."""

    def __init__(self, examples: Examples, buckets: Buckets, division: Division) -> None:
        super().__init__(examples, buckets, division.ranks)
        self._planned_keys = buckets.keys
        self.buckets = buckets = buckets.merged(division.shape_price * self.ranks)
        self._counts = []  # Of micro-batches, for each bucket.
        for key, size in zip(buckets.keys, buckets.batch_sizes, strict=True):
            fewest = math.ceil(size / (self.ranks * max(division.budget // key, 1)))
            self._counts.append(division.accumulate if isinstance(division.accumulate, int) else fewest)
        self._rows = [buckets.rows(bucket, self.ranks * count) for bucket, count in enumerate(self._counts)]
        self._by_size = np.argsort(np.multiply(buckets.keys, self._rows), kind="stable")[::-1].tolist()
        self.micro_batches = self._counts[self._by_size[0]]
        self.shapes = len(buckets.keys)
        self.longest_rows = self._rows[-1]

    def share(self, batch: PlannedBatch, rank: int, progress: float = 0) -> Features:
        bucket = bisect.bisect_left(self.buckets.keys, self._planned_keys[batch.bucket])
        return self._padded(batch.ids[rank :: self.ranks], bucket, batch.epoch, progress)

    def _padded(self, ids: np.ndarray, bucket: int, epoch: int, progress: float = 0) -> Features:
        features = self._load(ids, self.buckets.keys[bucket], epoch, progress)
        return spread(features, np.arange(len(ids)), self._counts[bucket], self._rows[bucket])

    def blanks(self) -> list[Features]:
        return [self._padded(np.zeros(0, np.int64), bucket, 0) for bucket in self._by_size]

    def largest(self) -> list[Features]:
        """The blank with the most positions, and the longest one, as attention grows with the length's square."""
        blanks = self.blanks()
        longest = self._by_size.index(self.shapes - 1)
        return [blanks[index] for index in sorted({0, longest})]

    def padding_fraction(self) -> float:
        return self.buckets.padding_fraction([self.ranks * count for count in self._counts])

    def describe(self) -> str:
        return self.buckets.describe([self.ranks * count for count in self._counts])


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
        used = tokens = slots = 0
        examples: Any = self.examples
        for source in mixture.parts(examples):
            count = getattr(source, "sampled", sum(self.buckets.counts))
            sample = hashing.permute(np.arange(min(count, 512)), count, hashing.Purpose.SHUFFLE, 0)
            weights = source.load(sample, self._width, 0)[self._slot_weights]
            used += int(np.count_nonzero(weights))
            tokens += int(source.lengths(sample).sum())
            slots = max(slots, weights.shape[1])
        return used / tokens, slots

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
