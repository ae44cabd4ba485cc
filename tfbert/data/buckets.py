"""Length buckets, and what an epoch in them looks like. All of it follows from the histogram of lengths."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from tfbert import console
from tfbert.config import BatchSettings


def bucket_keys(shortest: int, longest: int, count: int) -> list[int]:
    """Inclusive upper lengths of `count` buckets of equal width, as GluonNLP's ConstWidthBucket places them."""
    width = max((1 + longest - shortest) // count, 1)
    return sorted({max(longest - index * width, shortest) for index in range(count)})


@dataclasses.dataclass(frozen=True)
class Buckets:
    """Groups of examples of similar length. Each tuple has an entry for each bucket."""

    keys: tuple[int, ...]  # The length to which each bucket is padded, ascending.
    batch_sizes: tuple[int, ...]  # Sequences in one update, over all workers.
    counts: tuple[int, ...]  # Examples in each.
    tokens: tuple[int, ...]  # Real tokens in each.
    mixed: bool = False  # Batches are drawn at random, and padded to the bucket of their longest member.
    packed_shapes: int = 0  # For packing, which has one bucket: the most shapes that a micro-batch may have.

    @classmethod
    def for_lengths(cls, histogram: np.ndarray, settings: BatchSettings, max_length: int) -> Self:
        lengths = np.flatnonzero(histogram)
        if not len(lengths) or lengths[-1] > max_length:
            raise ValueError(f"Buckets need at least one example, and none longer than {max_length} tokens.")
        keys = [max_length if settings.batching == "pad" else int(lengths[-1])]
        if settings.batching not in ("pad", "pack"):
            keys = bucket_keys(int(lengths[0]), int(lengths[-1]), settings.num_buckets)
            keys = [keys[index] for index in np.unique(np.searchsorted(keys, lengths))]  # No empty buckets.
        members = [lengths[np.searchsorted(keys, lengths) == index] for index in range(len(keys))]
        total = settings.total_batch_size
        mixed = settings.batching == "random"
        ratio = 0 if mixed else settings.bucket_ratio
        return cls(
            keys=tuple(keys),
            batch_sizes=tuple(max(int(keys[-1] / key * ratio * total), total) for key in keys),
            counts=tuple(int(histogram[inside].sum()) for inside in members),
            tokens=tuple(int(histogram[inside] @ inside) for inside in members),
            mixed=mixed,
            packed_shapes=settings.num_buckets if settings.batching == "pack" else 0,
        )

    @functools.cached_property
    def joined(self) -> list[tuple[int, int]]:
        """(bucket, sequences) of each batch that is made of the buckets' leftovers at the end of an epoch.

        Leftovers are taken from the longest down, and a batch has the shape of its longest member's bucket.
        Only the last batch can be short.
        """
        left = np.repeat(np.arange(len(self.keys)), np.remainder(self.counts, self.batch_sizes))[::-1]
        batches = []
        while len(left):
            bucket = int(left[0])
            batches.append((bucket, min(self.batch_sizes[bucket], len(left))))
            left = left[self.batch_sizes[bucket] :]
        return batches

    @functools.cached_property
    def steps(self) -> tuple[int, ...]:
        """Updates of each bucket's shape in an epoch. Exact in any order, but for mixed batches only as expected."""
        if self.mixed:
            fits = (np.cumsum([0, *self.counts]) / sum(self.counts)) ** self.batch_sizes[0]
            batches = math.ceil(sum(self.counts) / self.batch_sizes[0])
            return tuple(np.diff(np.round(fits * batches)).astype(int).tolist())
        full = np.floor_divide(self.counts, self.batch_sizes)
        return tuple((full + np.bincount([bucket for bucket, _ in self.joined], minlength=len(full))).tolist())

    @property
    def steps_per_epoch(self) -> int:
        return sum(self.steps)

    def merged(self, price: float) -> Self:
        """These buckets without those that save fewer positions than `price` a step. The next longer takes theirs."""
        if not price or len(set(self.batch_sizes)) > 1:
            return self
        keys, counts, tokens, steps = map(list, (self.keys, self.counts, self.tokens, self.steps))
        while len(keys) > 1:
            savings = np.diff(keys) * steps[:-1] * self.batch_sizes[0] / self.steps_per_epoch
            least = int(savings.argmin())
            if savings[least] >= price:
                break
            for totals in (counts, tokens, steps):
                totals[least : least + 2] = [sum(totals[least : least + 2])]
            del keys[least]
        if len(keys) == len(self.keys):
            return self
        sizes = self.batch_sizes[: len(keys)]
        merged = type(self)(tuple(keys), sizes, tuple(counts), tuple(tokens), self.mixed)
        vars(merged)["steps"] = tuple(steps)  # Batches are still those of the plan. Not a field, as runs store those.
        return merged

    def rows(self, bucket: int, micro_batches: int) -> int:
        """Rows in each of the `micro_batches` (over all workers) of one update; those left over are filler."""
        return math.ceil(self.batch_sizes[bucket] / micro_batches)

    def padding_fraction(self, micro_batches: int | Sequence[int] = 1) -> float:
        """The share of an epoch's positions that hold no token, for so many micro-batches in all or in each bucket."""
        counts = np.broadcast_to(micro_batches, len(self.keys)).tolist()
        rows = [self.rows(bucket, count) * count for bucket, count in enumerate(counts)]
        return 1 - sum(self.tokens) / int(np.prod([self.steps, rows, self.keys], axis=0).sum())

    def describe(self, micro_batches: int | Sequence[int] = 1) -> str:
        rows = [["Key", "Sequences", "Batch size", "Steps", "Padding"]]
        columns = zip(self.keys, self.counts, self.batch_sizes, self.steps, self.tokens, strict=True)
        for key, count, size, steps, tokens in columns:
            rows.append([f"{key}", f"{count:,}", f"{size:,}", f"{steps:,}", f"{1 - tokens / (key * count):.1%}"])
        rows = [row[:-1] for row in rows] if self.mixed else rows  # A sequence is then not padded to its own key.
        return f"{console.table(rows)}\n{self.describe_epoch()}; {self.padding_fraction(micro_batches):.1%} is padding."

    def describe_epoch(self) -> str:
        return (
            f"{sum(self.counts):,} sequences and {sum(self.tokens):,} tokens in {self.steps_per_epoch:,} steps an epoch"
        )
