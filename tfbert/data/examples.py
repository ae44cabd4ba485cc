"""What the data pipeline needs of a task's examples."""

import abc
from typing import Protocol, Self

import numpy as np

from tfbert import hashing
from tfbert.data.store import Store

Features = dict[str, np.ndarray]


class Examples(Protocol):
    """Numbered examples. What `load` gives for an example must not depend on the others that are loaded with it.

    Where labels sit in slots of which many are empty, the attribute `slot_weights` may name a feature [rows, slots]
    that is 0 in the empty ones. Packing then lists the others. It measures their share on a sample, which the attribute
    `sampled` may keep to so many of the first examples.

    Examples that change over a run have a method `decayed(progress)`, which gives those for an update that is so far
    through the decay of the learning rate, from 0 to 1.
    """

    @property
    def histogram(self) -> np.ndarray:
        """How many examples have each length."""

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        """The number of tokens in each example."""

    def load(self, ids: np.ndarray, length: int, epoch: int) -> Features:
        """Arrays with a row for each id, padded to `length`, among them `attention_mask`.

        A row of zeros in every array must mean an example with no labels: such rows fill short batches.
        """


class StoredExamples(abc.ABC):
    """`Examples` that are kept in a prepared store."""

    caveat = ""  # What a score on them does not tell, as a sentence for the verdict.

    def __init__(self, store: Store) -> None:
        self.store = store
        self.histogram = store.histogram
        self.lengths = store.lengths

    @abc.abstractmethod
    def load(self, ids: np.ndarray, length: int, epoch: int) -> Features: ...

    @abc.abstractmethod
    def describe(self) -> str:
        """What was found in the files, in a line."""

    def shuffled(self, positions: np.ndarray, seed: int, epoch: int) -> np.ndarray:
        """The ids at these positions of an epoch. Training asks for them in ascending order."""
        return hashing.permute(positions, int(self.histogram.sum()), hashing.Purpose.SHUFFLE, seed, epoch)

    @property
    def excludes_held_out(self) -> bool:
        """Whether all that the run holds out has been left out of these examples."""
        return False

    def source_sizes(self) -> np.ndarray:
        """How many examples each source of a fine-tuning run's --mix has. They follow one another."""
        raise NotImplementedError

    def row_hashes(self) -> np.ndarray:
        """A uint64 for each labelled row of the files, by which it is known again. Empty where they are not known."""
        return np.zeros(0, np.uint64)

    def only(self, kept: np.ndarray) -> Self:
        """The same held-out examples, scored on some rows only. `kept` has a flag for each of the `row_hashes`."""
        raise NotImplementedError
