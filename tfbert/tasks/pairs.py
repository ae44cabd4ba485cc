"""What the tasks that learn from queries and documents share: their files, and rows that belong together."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from tfbert.config import PairSettings
from tfbert.data.examples import Features, StoredExamples
from tfbert.data.groups import GroupedExamples
from tfbert.data.hold_out import UNSCORED
from tfbert.data.store import Store
from tfbert.errors import UserError
from tfbert.formats.beir import Beir, find_with_splits
from tfbert.items.pairs import Pair, alike_in_scores, read_pairs
from tfbert.modeling.starting_point import StartingPoint
from tfbert.retrieval.collection import Collection, from_beir
from tfbert.storage.paths import Files
from tfbert.tasks.base import DataFiles, Task
from tfbert.tasks.head import Head
from tfbert.tasks.rows import RowExamples
from tfbert.tasks.stores import Items, Preparation, no_examples
from tfbert.text import Vocabulary


class PairTask(Task):
    """A task whose items are pairs, and whose held-out data is a collection to search."""

    mixes = "batches"
    settings: PairSettings
    sources: Sequence[Sequence[Path]] = ()  # The training files, by the sources of --mix.

    @property
    def takes_texts_alone(self) -> bool:
        return False

    def searched(self, collection: Collection, items: Items, preparation: Preparation) -> StoredExamples:
        """The held-out examples of a collection that was made of the `items`."""
        raise NotImplementedError

    def read(self, paths: Sequence[Path]) -> Iterator[Pair]:
        def of_source(number: int, own: Sequence[Path]) -> Iterator[Pair]:
            pairs = read_pairs(own, self.settings, self.reading, self.takes_texts_alone, makes_pairs=True)
            return (pair._replace(source=number) for pair in pairs) if number else pairs

        pairs = itertools.chain.from_iterable(itertools.starmap(of_source, enumerate(self.sources or [paths])))
        return self._checked(alike_in_scores(pairs), paths)

    def read_held_out(self, paths: Sequence[Path]) -> Iterator[Pair]:
        return self._checked(read_pairs(paths, self.settings, self.reading), paths)

    def _checked(self, pairs: Iterator[Pair], paths: Sequence[Path]) -> Iterator[Pair]:
        is_empty = True
        has_pairs = False
        for pair in pairs:
            is_empty = False
            has_pairs |= bool(pair.positive)
            yield pair
        if is_empty:
            raise no_examples(paths)
        if self.settings.positive_column and not has_pairs:
            raise UserError(f"No training file has the column {self.settings.positive_column!r}.")

    def hold_out_key(self, item: Pair) -> tuple[Sequence[str], Hashable]:
        """All pairs of an anchor are on one side of the split, and so are all that were made of one document."""
        return [item.document or item.anchor], None if item.positive else UNSCORED

    def find_files(self, patterns: Files, held_out: bool) -> list[Path]:
        return find_with_splits(patterns, "test" if held_out else "train")

    def more_files(self) -> list[Path]:
        """Those that decide the rows, besides the pairs' own."""
        return []

    def items(self, paths: Sequence[Path], cache: str | None, held_out: bool = False) -> Items:
        """The pairs of one input. A BEIR folder is named by its judgements, and its items come from three files."""
        read = self.read_held_out if held_out else self.read
        own = [file for path in paths for file in Beir.of(path) or [path]]
        return Items([*own, *self.more_files()], lambda: read(paths), self.reading, cache)

    def glance_at(self, held_out: Sequence[Path]) -> None:
        """Does nothing: held-out files are read first anyway, as the training files need no survey."""

    def survey(self, paths: Sequence[Path], start: StartingPoint, preparation: Preparation) -> tuple[Self, Items]:
        task = self.with_head(self.complete_head(self.new_head(start), start, preparation))
        return task, self.items(paths, preparation.cache)

    def new_head(self, start: StartingPoint) -> Head:
        return Head()

    def prepare(
        self, data: DataFiles, start: StartingPoint, preparation: Preparation
    ) -> tuple[Self, StoredExamples, StoredExamples | None]:
        task = self.with_head(self.head)
        task.sources = data.sources
        return super(PairTask, task).prepare(data, start, preparation)

    @property
    def mixing(self) -> list[list[int]]:
        """What --mix adds to the recipe of a training store."""
        return [[len(paths) for paths in self.sources]] if self.sources else []

    def examples(
        self, files: Files, vocabulary: Vocabulary, max_length: int, seed: int | None = 0, cache: str | None = None
    ) -> StoredExamples:
        """The examples of the files. A held-out BEIR folder is searched whole, and not only its pairs' documents."""
        paths = self.find_files(files, held_out=seed is None)
        if seed is not None or not any(map(Beir.of, paths)):
            return super().examples(paths, vocabulary, max_length, seed, cache)
        beir = Beir.of(paths[0])
        if len(paths) > 1 or not beir:
            raise UserError("A BEIR folder is scored by itself. Give --eval nothing else beside it.")
        items = self.items(paths, cache)
        before = self.reading.skipped
        collection = from_beir(beir, self.reading, self.settings.keep_same_ids)
        items.skipped = self.reading.skipped - before
        return self.searched(collection, items, Preparation(vocabulary, max_length, cache))


def with_caveat(examples: StoredExamples, pairs: Sequence[Pair]) -> StoredExamples:
    """The held-out examples of these pairs, which say so if those were made of documents."""
    if any(pair.document for pair in pairs):
        examples.caveat = "Queries that are made of documents can score unlike real ones: give real ones as --eval."
    return examples


class GroupedRows(GroupedExamples):
    """Groups of consecutive rows, each from one of the `starts`. A group's length is that of its longest row."""

    def __init__(self, store: Store, starts: np.ndarray) -> None:
        super().__init__(store)
        self.rows = RowExamples(store)
        self.starts = starts
        self.sizes = np.diff(starts, append=len(store))
        self._width = int(self.sizes.max())
        longest = np.maximum.reduceat(self.rows.column("lengths"), starts)
        self.histogram = np.bincount(longest)
        self.lengths = lambda ids: longest[ids]

    def source_sizes(self) -> np.ndarray:
        return np.bincount(self.rows.column("row/source")[self.starts])

    def load_groups(self, ids: np.ndarray) -> tuple[np.ndarray, Features, Callable[[np.ndarray], np.ndarray]]:
        """The `Members.texts` of these groups, their rows, and what lays a value for each row out like the first."""
        places = np.arange(self._width)
        has_text = places < self.sizes[ids, None]
        texts = np.where(has_text, self.starts[ids, None] + places, -1)

        def in_place(values: np.ndarray) -> np.ndarray:
            table = np.zeros((*texts.shape, *values.shape[1:]), values.dtype)
            table[has_text] = values
            return table

        return texts, self.rows.load(texts[has_text], 0, 0), in_place
