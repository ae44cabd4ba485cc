"""How a planned batch becomes one rank's micro-batches. It decides speed and memory, never the result."""

import abc
import bisect
import math
from typing import NamedTuple

import numpy as np

from tfbert.data.buckets import Buckets
from tfbert.data.examples import Examples, Features
from tfbert.data.plan import PlannedBatch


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
