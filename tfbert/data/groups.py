"""Examples that are groups of texts, for a loss that compares all texts of a batch with each other."""

import abc
import math
from typing import NamedTuple

import numpy as np

from tfbert.data.buckets import Buckets
from tfbert.data.examples import Examples, Features, StoredExamples
from tfbert.data.layout import Layout
from tfbert.data.packed_layout import PackedLayout
from tfbert.data.plan import Batch

OF_BATCH = "batch_"  # How the names start of features that describe the whole batch. Every rank has all of them.


class Members(NamedTuple):
    texts: np.ndarray  # [groups, width]: each group's texts by their ids, with -1 where it has fewer.
    features: Features  # Of the whole batch, with a row for each group.


class GroupedExamples(StoredExamples):
    """An id is a group's. Its `texts` are what the encoder takes, each as a sequence of its own."""

    texts: Examples

    @abc.abstractmethod
    def members(self, ids: np.ndarray) -> Members: ...

    def text_buckets(self, buckets: Buckets) -> Buckets:
        """From the groups' one bucket, that of their texts, with as many as a batch has on average."""
        groups, histogram = sum(buckets.counts), self.texts.histogram
        texts, tokens = int(histogram.sum()), int(histogram @ np.arange(len(histogram)))
        in_batch = math.ceil(min(buckets.batch_sizes[0], groups) * texts / groups)
        return Buckets(buckets.keys, (in_batch,), (texts,), (tokens,), packed_shapes=buckets.packed_shapes)

    def load(self, ids: np.ndarray, length: int, epoch: int) -> Features:
        """The first text of each group."""
        return self.texts.load(self.members(ids).texts[:, 0], length, epoch)


class GroupedLayout(Layout):
    """A batch's texts are packed and shared out whatever their groups, so a micro-batch can be as small as one text.

    Each row has its `slot` in [groups x width]. Features that are `OF_BATCH` have the shape [1, groups, ...], and are
    0 where a short batch has no group.
    """

    examples: GroupedExamples

    def __init__(
        self,
        examples: GroupedExamples,
        buckets: Buckets,
        ranks: int,
        accumulate: int | str,
        budget: int,
        shape_price: float = 0,
    ) -> None:
        super().__init__(examples, buckets, ranks)
        self._groups, of_texts = min(buckets.batch_sizes[0], sum(buckets.counts)), examples.text_buckets(buckets)
        self._packed = packed = PackedLayout(examples.texts, of_texts, ranks, accumulate, budget, shape_price)
        self.micro_batches, self.shapes, self.longest_rows = packed.micro_batches, packed.shapes, packed.longest_rows

    def share(self, batch: Batch, rank: int, progress: float = 0) -> Features:
        members = self.examples.members(batch.ids)
        slots = np.flatnonzero(members.texts >= 0)
        texts = members.texts.ravel()[slots]
        share = self._packed.share(batch._replace(ids=texts), rank, progress)
        order = np.argsort(texts)
        places = order[np.searchsorted(texts, share["example_id"], sorter=order)]
        return share | {"slot": np.where(share["example_id"] >= 0, slots[places], -1)} | self._of_batch(members)

    def _of_batch(self, members: Members) -> Features:
        def filled(values: np.ndarray) -> np.ndarray:
            return np.concatenate([values, np.zeros((self._groups - len(values), *values.shape[1:]), values.dtype)])

        features = members.features | {"has_text": (members.texts >= 0).astype(np.int32)}
        return {OF_BATCH + name: filled(values)[None] for name, values in features.items()}

    def blanks(self) -> list[Features]:
        nothing = self._of_batch(self.examples.members(np.zeros(0, np.int64)))
        return [blank | {"slot": blank["example_id"]} | nothing for blank in self._packed.blanks()]

    def padding_fraction(self) -> float:
        return self._packed.padding_fraction()

    def describe(self) -> str:
        return self._packed.describe()
