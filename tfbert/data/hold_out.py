"""Chooses the part of the training data that `--hold-out` keeps for scoring."""

import array
import collections
import hashlib
import json
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfbert.readers.records import plain_text

UNSCORED = object()  # As an item's class: it is held out only with an equal text that has another, and takes no share.


class HoldOut(NamedTuple):
    """A choice of texts to hold out. It follows from the texts and the seed, and not from their order.

    Texts that differ only in case or spacing are on one side.
    """

    share: float
    seed: int

    def draws(self, text: str) -> bool:
        """Whether a text is held out, decided without the others, as a stream needs."""
        return hash_of([text], self.seed) < self.share * 2**64

    def choose(self, items: Iterable[tuple[Sequence[str], Hashable]]) -> np.ndarray:
        """For each item's texts and class, whether it is held out. Each class gives its share, but never all it has."""
        lots = array.array("Q")
        classes = array.array("q")
        numbers: dict[Hashable, int] = {}
        for texts, label in items:
            lots.append(hash_of(texts, self.seed))
            classes.append(-1 if label is UNSCORED else numbers.setdefault(label, len(numbers)))
        is_scored = np.asarray(classes) >= 0
        if not is_scored.any():
            return is_scored
        # A group is the items with one text. Where their classes differ, it counts for the first by name.
        by_name = np.argsort(np.argsort([str(label) for label in numbers]))
        distinct, group_of, sizes = np.unique(np.asarray(lots)[is_scored], return_inverse=True, return_counts=True)
        class_of = np.full(len(sizes), len(numbers))
        np.minimum.at(class_of, group_of, by_name[np.asarray(classes)[is_scored]])

        held = np.zeros(len(sizes), bool)
        owed = 0.0  # What a class could not give exactly falls to the next.
        order = np.argsort(class_of, kind="stable")
        for groups in np.split(order, np.flatnonzero(np.diff(class_of[order])) + 1):
            own = self.share * sizes[groups].sum()
            wanted = own + np.clip(owed, -1, 1)
            taken = 0
            for group in groups[:-1]:
                if taken + sizes[group] / 2 <= wanted:
                    held[group] = True
                    taken += sizes[group]
            owed += own - taken
        return np.isin(lots, distinct[held])

    def sparing(self, is_held: np.ndarray, items: Iterable[tuple[Sequence[str], Collection[str]]]) -> np.ndarray:
        """Takes back as few held-out texts as give each label one to train on. An item is its texts and labels."""
        trained: set[str] = set()
        places_of: dict[int, list[int]] = collections.defaultdict(list)  # Of held-out items, by their lots.
        labels_of: dict[int, set[str]] = collections.defaultdict(set)
        for place, (texts, labels) in enumerate(items):
            if is_held[place]:
                lot = hash_of(texts, self.seed)
                places_of[lot].append(place)
                labels_of[lot].update(labels)
            else:
                trained.update(labels)
        is_held = is_held.copy()
        for lot in sorted(labels_of, key=lambda lot: (-len(labels_of[lot] - trained), lot)):
            if labels_of[lot] - trained:
                trained |= labels_of[lot]
                is_held[places_of[lot]] = False
        return is_held


def hash_of(texts: Sequence[str], seed: int = 0) -> int:
    """A 64-bit hash of the texts' `plain_text`."""
    plain = [plain_text(text) for text in texts]
    return int.from_bytes(hashlib.blake2b(json.dumps([seed, plain]).encode(), digest_size=8).digest())
