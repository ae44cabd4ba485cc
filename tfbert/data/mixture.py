"""Several sources as one endless stream of examples, in which each has a set share of the tokens."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tfbert import files
from tfbert.data.examples import Features, StoredExamples
from tfbert.data.store import Store


class Stores(NamedTuple):
    """What a run asks of its data's store, answered for several."""

    fingerprint: str
    histogram: np.ndarray
    totals: dict[str, np.ndarray]

    @classmethod
    def of(cls, repeated: Sequence[tuple[Store, float]]) -> Self:
        """Some stores, each of which counts so many times."""
        histogram = np.zeros(max(len(store.histogram) for store, _ in repeated))
        for store, repeats in repeated:
            histogram[: len(store.histogram)] += repeats * store.histogram
        counts = np.maximum(np.rint(histogram), histogram > 0).astype(np.int64)  # No length is rounded away.
        token_counts = np.sum([repeats * np.array(store.totals["token_counts"]) for store, repeats in repeated], 0)
        return cls(files.digest([store.fingerprint for store, _ in repeated]), counts, {"token_counts": token_counts})


class Source(NamedTuple):
    """One `--train` of a mixture."""

    name: str
    examples: StoredExamples | None  # None if its weight is 0.
    weight: float
    passes_before: float = 0.0  # That earlier phases have made over it.

    @property
    def sequences(self) -> int:
        return int(self.examples.histogram.sum()) if self.examples else 0

    @property
    def tokens(self) -> int:
        return int(self.examples.histogram @ np.arange(len(self.examples.histogram))) if self.examples else 0


class Mixture(StoredExamples):
    """Examples whose ids are the places in an endless stream, so that an id alone says which example it is.

    The sources take turns as evenly as their weights allow. Each goes through its examples in epochs of its own.
    An epoch of the mixture, which its `histogram` describes, has as many tokens as the sources hold together.
    """

    store: Any  # `Stores`

    def __init__(self, sources: Sequence[Source], seed: int) -> None:
        self.sources = sources
        self._seed = seed
        self._examples: dict[int, Any] = {number: own.examples for number, own in enumerate(sources) if own.examples}
        tokens = np.array([source.tokens for source in sources])
        weights = np.array([source.weight for source in sources], float)
        repeats = weights / weights.sum() * tokens.sum() / np.maximum(tokens, 1)  # In an epoch, as are the turns.
        self._sizes = np.array([source.sequences for source in sources])
        self._turns = repeats * self._sizes
        self.store = Stores.of([(examples.store, repeats[number]) for number, examples in self._examples.items()])
        self.histogram = self.store.histogram
        self.slot_weights = getattr(next(iter(self._examples.values())), "slot_weights", None)

    @classmethod
    def unweighted(cls, examples: Sequence[StoredExamples]) -> Self:
        """Several sources, each of which counts as much as it is large."""
        sources = (Source("", own, 0) for own in examples)
        return cls([source._replace(weight=source.tokens) for source in sources], seed=0)

    def passes_after(self, sequences: float) -> dict[str, float]:
        """How often each source has been seen, in this phase and those before, once so many sequences are drawn."""
        passes = (sequences * self._turns / self._turns.sum() / np.maximum(self._sizes, 1)).tolist()
        return {source.name: source.passes_before + own for source, own in zip(self.sources, passes, strict=True)}

    @property
    def excludes_held_out(self) -> bool:
        return all(examples.excludes_held_out for examples in self._examples.values())

    def shuffled(self, positions: np.ndarray, seed: int, epoch: int) -> np.ndarray:
        return positions  # Each source shuffles its own.

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        lengths = np.zeros(len(ids), np.int32)
        for number, rows, own_ids, _ in self._drawn(ids):
            lengths[rows] = self._examples[number].lengths(own_ids)
        return lengths

    def source_tokens(self, ids: np.ndarray) -> list[int]:
        """How many of these examples' tokens come from each source."""
        numbers, _ = take_turns(ids, self._turns)
        return np.bincount(numbers, self.lengths(ids), len(self.sources)).astype(int).tolist()

    def load(self, ids: np.ndarray, length: int, epoch: int) -> Features:
        """The mixture's own `epoch` plays no part: an example is masked for the epoch of its source."""
        blanks = [examples.load(ids[:0], length, 0) for examples in self._examples.values()]
        shapes = {name: max(blank[name].shape[1:] for blank in blanks) for name in blanks[0]}  # Slots may differ.
        features = {name: np.zeros((len(ids), *shape), blanks[0][name].dtype) for name, shape in shapes.items()}
        for number, rows, own_ids, own_epoch in self._drawn(ids):
            for name, values in self._examples[number].load(own_ids, length, own_epoch).items():
                place: Any = (rows, *map(slice, values.shape[1:]))
                features[name][place] = values
        return features

    def decayed(self, progress: float) -> Self:
        mixture = copy.copy(self)
        mixture._examples = {number: own.decayed(progress) for number, own in self._examples.items()}
        return mixture

    def describe(self) -> str:
        return "; ".join(examples.describe() for examples in self._examples.values())

    def _drawn(self, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray, int]]:
        """For each source and epoch among `ids`: the source's number, where in `ids`, its own ids, and that epoch."""
        numbers, turns = take_turns(ids, self._turns)
        for number, examples in self._examples.items():
            rows = np.flatnonzero(numbers == number)
            size = int(self._sizes[number])
            epochs, places = np.divmod(turns[rows] + round(self.sources[number].passes_before * size), size)
            for epoch in np.unique(epochs).tolist():
                is_of_epoch = epochs == epoch
                yield number, rows[is_of_epoch], examples.shuffled(places[is_of_epoch], self._seed, epoch), epoch


def take_turns(places: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whose turn each place in a stream is, and how many turns that source has had before it.

    The first source takes its share of the places, evenly spread. The next takes its share of those left over.
    """
    numbers = np.full(len(places), -1)
    turns = np.zeros(len(places), np.int64)
    places = places.astype(np.int64)
    for number in np.flatnonzero(weights):
        share = weights[number] / weights[number:].sum()
        before = np.floor(places * share + 0.5).astype(np.int64)
        is_own = (numbers < 0) & (np.floor((places + 1) * share + 0.5) > before)
        numbers[is_own] = number
        turns[is_own] = before[is_own]
        places = places - before
    return numbers, turns


def parts(examples: StoredExamples) -> list[StoredExamples]:
    """The examples of each source that a mixture draws on. Any others are their own one part."""
    if not isinstance(examples, Mixture):
        return [examples]
    return [source.examples for source in examples.sources if source.examples]
