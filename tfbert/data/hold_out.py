"""Chooses the part of the training data that `--hold-out` keeps for scoring."""

import array
import collections
import hashlib
import json
import unicodedata
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

UNSCORED = object()  # As an item's class: it is held out only with an equal text that has another, and takes no share.


class HoldOut(NamedTuple):
    """The choice follows from the texts and the seed, and not from their order.

    Texts that differ only in case or spacing are on one side.
    """

    share: float
    seed: int

    def draws(self, text: str) -> bool:
        """For a stream, where each text decides for itself."""
        return self._lot([text]) < self.share * 2**64

    def choose(self, items: Iterable[tuple[Sequence[str], Hashable]]) -> np.ndarray:
        """For each item's texts and class, whether it is held out. Each class gives its share, but never all it has."""
        lots, classes, numbers = array.array("Q"), array.array("q"), dict[Hashable, int]()
        for texts, label in items:
            lots.append(self._lot(texts))
            classes.append(-1 if label is UNSCORED else numbers.setdefault(label, len(numbers)))
        is_scored = np.asarray(classes) >= 0
        if not is_scored.any():
            return is_scored
        # A group is the items with one text. Where their classes differ, it counts for the first by name.
        by_name = np.argsort(np.argsort([*map(str, numbers)]))
        distinct, group_of, sizes = np.unique(np.asarray(lots)[is_scored], return_inverse=True, return_counts=True)
        class_of = np.full(len(sizes), len(numbers))
        np.minimum.at(class_of, group_of, by_name[np.asarray(classes)[is_scored]])

        held, owed = np.zeros(len(sizes), bool), 0.0  # What a class could not give exactly falls to the next.
        order = np.argsort(class_of, kind="stable")
        for groups in np.split(order, np.flatnonzero(np.diff(class_of[order])) + 1):
            own = self.share * sizes[groups].sum()
            wanted, taken = own + np.clip(owed, -1, 1), 0
            for group in groups[:-1]:
                if held_too := taken + sizes[group] / 2 <= wanted:
                    taken += sizes[group]
                held[group] = held_too
            owed += own - taken
        return np.isin(lots, distinct[held])

    def sparing(self, is_held: np.ndarray, items: Iterable[tuple[Sequence[str], Collection[str]]]) -> np.ndarray:
        """`is_held` without as few texts as give each label one to train on. Items are their texts and labels."""
        trained, held = set[str](), collections.defaultdict[int, tuple[list[int], set[str]]](lambda: ([], set()))
        for place, (texts, labels) in enumerate(items):
            if is_held[place]:
                places, found = held[self._lot(texts)]
                places.append(place)
                found.update(labels)
            else:
                trained.update(labels)
        is_held = is_held.copy()
        for lot in sorted(held, key=lambda lot: (-len(held[lot][1] - trained), lot)):
            if (labels := held[lot][1]) - trained:
                trained |= labels
                is_held[held[lot][0]] = False
        return is_held

    def _lot(self, texts: Sequence[str]) -> int:
        return hash_of(texts, self.seed)


def plain_text(text: str) -> str:
    """Equal for texts that differ only in case or spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def hash_of(texts: Sequence[str], seed: int = 0) -> int:
    """64 bits of their `plain_text`."""
    plain = [*map(plain_text, texts)]
    return int.from_bytes(hashlib.blake2b(json.dumps([seed, plain]).encode(), digest_size=8).digest())
