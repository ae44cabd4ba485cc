"""The base of the fine-tuning tasks. Evaluation and prediction share `encode`, `condense` and `decode`."""

import abc
import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import tensorflow as tf

from tfbert.config.tasks import FINETUNING_DEFAULTS
from tfbert.data.examples import Features, StoredExamples
from tfbert.data.shared_work import SharedWork
from tfbert.data.store import Shard, Store
from tfbert.errors import UserError
from tfbert.modeling import ModelFolder
from tfbert.modeling.families import DEFAULT_FAMILY
from tfbert.modeling.family import Family, HeadLayout
from tfbert.readers.records import Record
from tfbert.serving.predictor import Predictor
from tfbert.storage.paths import Files, find_files, name_files
from tfbert.streams import in_groups
from tfbert.tasks.base import Evaluation, Task
from tfbert.tasks.finetuning.labels import OF_TRAINING
from tfbert.tasks.finetuning.row_predictor import RowPredictor
from tfbert.tasks.finetuning.rows import ROW_HASH, Counts, Row, RowExamples, to_shard
from tfbert.tasks.finetuning.sources import Source
from tfbert.text import Tokenizer, Vocabulary
from tfbert.training import Objective, Trainer

Item = TypeVar("Item")
REVISION = 1  # Part of a store's fingerprint. Raise it when the same files would give other rows.
SHARD_ROWS, ITEMS_AT_ONCE = 2**15, 512


class Finetuning(Task, Generic[Item]):
    """A task whose data is a list of items: texts, sentences or questions."""

    defaults = FINETUNING_DEFAULTS
    # A task names one of the families' heads, or else a head of its own: a class for transformers, and a layer.
    head_kind: ClassVar[str | None] = None
    architecture: ClassVar[str]
    head_name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if kind := vars(cls).get("head_kind"):
            cls.architecture, cls.head_name, *_ = DEFAULT_FAMILY.head(kind)

    @classmethod
    def layout(cls, family: Family) -> HeadLayout:
        own = HeadLayout(cls.architecture, cls.head_name, (f"{cls.head_name}.weight",))
        if cls.head_kind is None:
            return own
        usual = family.head(cls.head_kind)
        return own if family is DEFAULT_FAMILY and own[:2] != usual[:2] else usual  # A subclass may rename the head.

    @abc.abstractmethod
    def read(self, paths: Sequence[Path]) -> Iterator[Item]:
        """Labelled items that `encode` will take. `self.reading.sift` deals with the bad ones."""

    @abc.abstractmethod
    def parse(self, record: Record) -> Item:
        """An item to predict."""

    @abc.abstractmethod
    def describe_head(self, items: Iterable[Item], start: Mapping[str, Any]) -> dict[str, Any]:
        """The head that the training items call for. `start` is the head that training starts from, if any."""

    @abc.abstractmethod
    def encode(self, items: Sequence[Item], tokenizer: Tokenizer, max_length: int, counts: Counts) -> list[list[Row]]:
        """At least one row for each item. Whatever is clipped, mended or skipped is added to `counts`."""

    @abc.abstractmethod
    def condense(self, row: Features, logits: np.ndarray) -> Any:
        """The little that `decode` needs of one padded row's logits."""

    @abc.abstractmethod
    def decode(self, item: Item, condensed: Sequence[Any]) -> dict[str, Any]:
        """An item's prediction, from its rows in order."""

    @abc.abstractmethod
    def measure(self, results: Iterable[tuple[Item, Sequence[Any]]], tune: bool) -> Evaluation:
        """Scores of labelled items and their condensed rows."""

    def condense_batch(self, batch: Features, logits: np.ndarray) -> list[Any]:
        rows = ({name: values[index] for name, values in batch.items()} for index in range(len(logits)))
        return [*map(self.condense, rows, logits)]

    def _condense_to_score(self, batch: Features, logits: np.ndarray) -> list[Any]:
        """What `measure` gets. It is kept for every held-out row."""
        return self.condense_batch(batch, logits)

    def check_held_out(self, paths: Sequence[Path]) -> None:
        """Refuses, before training starts, what only scoring would stumble on."""

    def _read_held_out(self, paths: Sequence[Path]) -> Iterable[Item]:
        self.check_held_out(paths)
        return self.read(paths)

    def survey(self, files: Files, max_length: int, start: ModelFolder | None = None) -> None:
        family, paths = start.family if start else DEFAULT_FAMILY, find_files(files)
        self.head = self._blank_head(family, max_length)
        self.head = self.head | self._describe(self.read(paths), paths, start)
        self.fresh_weights = self._fresh_weights(family, start)

    def _blank_head(self, family: Family, max_length: int) -> dict[str, Any]:
        return {"architectures": [self.layout(family).architecture], "tfbert_max_length": max_length}

    def _describe(self, items: Iterator[Item], paths: Sequence[Path], start: ModelFolder | None) -> dict[str, Any]:
        if (first := next(items, None)) is None:
            raise UserError(f"There are no examples in {name_files(paths)}.")
        return self.describe_head(itertools.chain([first], items), self._starting_head(start) or {})

    def _starting_head(self, start: ModelFolder | None) -> dict[str, Any] | None:
        return _head_of(start, self.head_kind) if start and self.has_head(start) else None

    def _fresh_weights(self, family: Family, start: ModelFolder | None) -> tuple[str, ...]:
        before = self._starting_head(start)
        return self.fresh_weights if before is not None and self._fits(before) else (f"{self.layout(family).name}.",)

    def _fits(self, before: Mapping[str, Any]) -> bool:
        """Whether training can go on from such a head."""
        return before.get("id2label") == self.head.get("id2label")

    def adopt(self, folder: ModelFolder) -> Self:
        self.head = _head_of(folder, self.head_kind)
        return self

    def examples(
        self, files: Files, vocabulary: Vocabulary, max_length: int, seed: int | None = 0, cache: str | None = None
    ) -> RowExamples:
        """Held-out items stay in memory, for the scores of every evaluation."""
        source, before = Source(find_files(files), cache), self.reading.skipped
        held_out = list(self._read_held_out(source.paths)) if seed is None else None

        def items() -> Iterable[Item]:
            return self.read(source.unchanged_paths()) if held_out is None else held_out

        skipped = self.reading.skipped - before
        store = self._store(source, items, skipped, vocabulary, max_length, self.begun_store, held_out=seed is None)
        if held_out is not None and not self._can_score(store, len(held_out)):
            store = self._store(source, items, skipped, vocabulary, max_length, begun=None, held_out=True)
        return RowExamples(store, items)

    def _can_score(self, store: Store, items: int) -> bool:
        """Not if earlier code has prepared it, and found other items in the files."""
        last = RowExamples(store, list).load(np.array([len(store) - 1]), 1, 0)
        return last["item"][0] + 1 == items

    def _named_labels(self, paths: Sequence[Path]) -> list[str]:
        """The labels that are in the files' paths, and not in their content."""
        return []

    def _store(
        self,
        source: Source,
        items: Callable[[], Iterable[Item]],
        skipped: int,
        vocabulary: Vocabulary,
        length: int,
        begun: str | None,
        part: Sequence[Any] = (),
        held_out: bool = False,
    ) -> Store:
        """`part` tells apart stores that hold only some of the files' items."""

        def build(work: SharedWork) -> Iterator[Shard]:
            tokenizer, counts, numbers = Tokenizer(vocabulary), Counts(), itertools.count()
            marks: collections.deque[Row] = collections.deque()  # For the items that are being encoded.

            def marked() -> Iterator[Item]:
                for item in items():
                    marks.append({} if (found := self._row_hash(item)) is None else {ROW_HASH: found})
                    yield item

            def numbered(rows: list[Row]) -> list[Row]:
                mark, item = marks.popleft(), {"item": next(numbers)}
                return [row | item | (mark if row is rows[0] else {}) for row in rows]

            groups = in_groups(marked(), ITEMS_AT_ONCE)
            if held_out:
                encoded = Finetuning._encode_to_train_on(self, groups, tokenizer, length, counts, work)
            else:
                encoded = self._encode_to_train_on(groups, tokenizer, length, counts, work)
            for shard in in_groups(itertools.chain.from_iterable(map(numbered, encoded)), SHARD_ROWS):
                yield to_shard(shard, dict(counts))
                counts.clear()

        head = {key: value for key, value in self.head.items() if key not in OF_TRAINING}
        recipe = self.recipe(self.name, REVISION, vocabulary.digest, length, self.settings.decisive(), head)
        recipe += [*part, *self._more_recipe(source.cache, not held_out)]
        paths, kind = source.unchanged_paths(), f"{type(self).__module__}.{type(self).__qualname__}"
        recipe += self._named_labels(paths)
        store = Store.prepare(
            paths,
            recipe,
            lambda work: self.counting_skipped(build(work), skipped),
            source.cache,
            kind,
            begun,
            self.prepares_together and not held_out,
        )
        if not len(store):
            raise UserError(f"There are no examples in {name_files(source.paths)}.")
        return store

    def _row_hash(self, item: Item) -> int | None:
        return None

    def _encode_to_train_on(
        self, groups: Iterable[list[Item]], tokenizer: Tokenizer, max_length: int, counts: Counts, work: SharedWork
    ) -> Iterator[list[Row]]:
        """Each item's rows."""
        return (rows for group in groups for rows in self.encode(group, tokenizer, max_length, counts))

    def _more_recipe(self, cache: Path, to_train_on: bool) -> list[Any]:
        return []

    def score(self, trainer: Trainer, examples: StoredExamples, dataset: tf.data.Dataset, tune: bool) -> Evaluation:
        assert isinstance(examples, RowExamples)
        mine: list[tuple[int, int, Any]] = []

        def collect(batch: Features, logits: np.ndarray) -> None:
            real = batch["example_id"] >= 0
            condensed = self._condense_to_score({name: values[real] for name, values in batch.items()}, logits[real])
            mine.extend(zip(batch["example_id"][real].tolist(), batch["item"][real].tolist(), condensed, strict=True))

        losses = self._losses(trainer, dataset, collect)
        rows = sorted(itertools.chain.from_iterable(trainer.communicator.gather(mine)), key=lambda row: row[0])
        by_item = ([found for *_, found in group] for _, group in itertools.groupby(rows, lambda row: row[1]))
        found = trainer.communicator.on_rank_zero(
            lambda: self.measure(zip(examples.items(), by_item, strict=True), tune), patient=True
        )
        return found._replace(scores=found.scores | losses)

    @classmethod
    def has_head(cls, folder: ModelFolder) -> bool:
        if cls.head_kind and cls.head_kind not in folder.family.heads:
            return False
        layout = cls.layout(folder.family)
        # Classifiers and taggers name their weights alike, so config.json's word counts where it has one.
        named = folder.content.get("architectures") or [layout.architecture]
        return folder.weight_names.issuperset(layout.known_by) and layout.architecture in named

    @classmethod
    def settings_of(cls, folder: ModelFolder) -> dict[str, Any]:
        length = folder.content.get("tfbert_max_length", folder.config.max_length)
        return {"max_length": length, **folder.content.get("tfbert_settings", {})}

    def loaded(self, folder: ModelFolder, max_length: int | None) -> tuple[Objective, int]:
        """The trained model, and `max_length` or else the model's own."""
        folder.load_whole(model := self.model(folder.config))
        return model, max_length or self.settings_of(folder)["max_length"]

    def predictor(self, folder: ModelFolder, max_length: int | None, top_k: int) -> Predictor:
        return RowPredictor(self, folder, max_length)


def _head_of(folder: ModelFolder, kind: str | None) -> dict[str, Any]:
    head = {key: value for key, value in folder.content.items() if key.startswith("tfbert_") or key == "problem_type"}
    labelling = () if kind == "span" else ("sequence", "token")  # A span head may share their name.
    layouts = (folder.family.heads[other] for other in labelling if other in folder.family.heads)
    if shape := next(filter(None, (folder.weight_shape(f"{layout.name}.weight") for layout in layouts)), None):
        names = folder.content.get("id2label", {})
        head["id2label"] = {str(index): str(names.get(str(index), f"LABEL_{index}")) for index in range(shape[0])}
    return head
