"""Examples that are groups of texts, for a loss that compares all texts of a batch with each other."""

import abc
import math
from typing import NamedTuple

import numpy as np

from tfbert.data.buckets import Buckets
from tfbert.data.examples import Examples, Features, StoredExamples
from tfbert.data.layout import Division, Layout, PackedLayout
from tfbert.data.plan import PlannedBatch

OF_BATCH = "batch_"  # How the names start of features that describe the whole batch. Every rank has all of them.


class Members(NamedTuple):
    """What the groups of a batch hold."""

    texts: np.ndarray  # [groups, width]: each group's texts by their ids, with -1 where it has fewer.
    features: Features  # Of the whole batch, with a row for each group.


class GroupedExamples(StoredExamples):
    """Examples whose ids number groups. The encoder takes the groups' `texts`, each as a sequence of its own."""

    texts: Examples

    @abc.abstractmethod
    def members(self, ids: np.ndarray) -> Members: ...

    def text_buckets(self, buckets: Buckets) -> Buckets:
        """The one bucket of the texts, given that of the groups. Its batch has as many texts as theirs on average."""
        groups = sum(buckets.counts)
        histogram = self.texts.histogram
        texts = int(histogram.sum())
        tokens = int(histogram @ np.arange(len(histogram)))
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

    def __init__(self, examples: GroupedExamples, buckets: Buckets, division: Division) -> None:
        super().__init__(examples, buckets, division.ranks)
        self._groups = min(buckets.batch_sizes[0], sum(buckets.counts))
        self._packed = PackedLayout(examples.texts, examples.text_buckets(buckets), division)
        self.micro_batches = self._packed.micro_batches
        self.shapes = self._packed.shapes
        self.longest_rows = self._packed.longest_rows

    def share(self, batch: PlannedBatch, rank: int, progress: float = 0) -> Features:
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
