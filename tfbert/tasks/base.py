"""`Task`: all that a run, `evaluate`, `predict` and `export` need to know of what a model is for."""

import copy
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import tensorflow as tf
from more_itertools import take

from tfbert.config import ExportSettings, ReadingSettings, TrainSettings
from tfbert.config.defaults import default_epochs, size_defaults
from tfbert.config.tasks import FINETUNING_DEFAULTS
from tfbert.data.examples import Examples, Features, StoredExamples
from tfbert.data.hold_out import HoldOut
from tfbert.data.shared_work import SharedWork
from tfbert.errors import UserError
from tfbert.migrations import Rules
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.family import Family, HeadLayout
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record
from tfbert.serving import Served
from tfbert.serving.pipeline import Pipeline
from tfbert.storage.copies import size_of
from tfbert.storage.paths import Files, find_files
from tfbert.streams import in_groups
from tfbert.tasks.evaluation import Evaluation, Result, score_rows
from tfbert.tasks.head import Head, HeadModel
from tfbert.tasks.labels import OldRow, copy_rows, inherit_labels, matching_rows
from tfbert.tasks.outside import code_identity, code_of, own_settings
from tfbert.tasks.rows import Counts, Row, RowExamples, decode_items, frame_items, reduce_rows
from tfbert.tasks.stores import Items, Preparation, row_examples, split_items
from tfbert.tasks.teacher import Teacher
from tfbert.text import Tokenizer, Vocabulary
from tfbert.training import Objective, Trainer

_TOKENS_SHOWN = 30  # At each end of an example.
_SLOW_TO_READ = 2**20  # Bytes.
_GLANCE = 100  # Items.
_DECODED_AT_ONCE = 256


class DataFiles(NamedTuple):
    train: Sequence[Path]
    eval: Sequence[Path] = ()
    hold_out: HoldOut | None = None
    sources: Sequence[Sequence[Path]] = ()  # The training files again, by the sources of --mix.


class Task:
    """A job for an encoder. An item is one labelled example of a file, and a row is one sequence for the model.

    A task reads items, and its `Pipeline` frames their texts as rows and decodes the model's outputs. Training,
    scoring, `predict` and the SavedModel all go through that one pipeline. A subclass writes the first six methods, and
    inherits the rest. No method changes a task: those that learn something return a copy.
    """

    name: ClassVar[str]
    settings_type: ClassVar[type[ReadingSettings]] = ReadingSettings
    defaults: ClassVar[Mapping[str, Any]] = FINETUNING_DEFAULTS  # For the settings that the user leaves out.
    head_type: ClassVar[type[Head]] = Head
    head_kind: ClassVar[str | None] = None  # One of the families' heads. Without one, the head has the task's name.
    example_name = "sequences"  # What --total-batch-size counts.
    mixes: ClassVar[str | None] = None  # What --mix shares out among the sources: "tokens" or "batches".
    usual_epochs: ClassVar[int] = 3

    def __init__(self, settings: ReadingSettings | None = None) -> None:
        self.settings: Any = settings or self.settings_type()
        self.given: Collection[str] = self.settings.given.keys()  # The names of the settings that the user gave.
        self.reading = Reading(self.settings)
        self.head: Any = self.head_type()
        self.teacher: Teacher | None = None

    @property
    def rules(self) -> Rules:
        return self.reading.rules

    # What every task writes.

    def read(self, paths: Sequence[Path]) -> Iterable[Any]:
        """The labelled items of some files. They must be picklable. `self.reading.sift` deals with bad ones."""
        raise NotImplementedError

    def texts_of(self, item: Any) -> Sequence[str]:
        """An item's texts, in the order of the pipeline's inputs."""
        raise NotImplementedError

    def add_labels(self, item: Any, rows: Sequence[Row], counts: Counts) -> None:
        """Gives an item's rows the features that the loss reads. What the user should know goes into `counts`."""
        raise NotImplementedError

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> Objective:
        """A model with new weights, whose `encoder` is that of the config's family. `dtype` is a Keras policy."""
        raise NotImplementedError

    def pipeline(self) -> Pipeline:
        raise NotImplementedError

    def measure(self, results: Iterable[Result], tune: bool) -> Evaluation:
        """The scores of held-out items. `tune` allows fitting thresholds to them."""
        raise NotImplementedError

    # What many tasks add.

    def describe_head(self, items: Iterator[Any], start: StartingPoint) -> Head:
        """The head that the training items call for, such as one with their labels."""
        return self.head_type()

    def score_names(self, held_out: StoredExamples) -> Sequence[str]:
        """The scores that may choose the best model, the usual one first. Lower is better for a name ending in loss."""
        return ()

    def hold_out_key(self, item: Any) -> tuple[Sequence[str], Hashable]:
        """For --hold-out: the texts that must not be on both sides, and the class that must be."""
        return self.texts_of(item), None

    def labels_of(self, item: Any) -> Collection[str]:
        """For --hold-out, which leaves each of these labels an item to train on."""
        return ()

    def show_labels(self, row: Features, tokens: list[str]) -> tuple[list[str], str]:
        """For the log: a row's tokens with their labels, and the label of the whole row."""
        return tokens, ""

    # The settings of a run.

    def defaults_for(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults of a new run that follow from the user's own settings."""
        return dict(self.defaults)

    def defaults_from(self, start: StartingPoint, values: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults of a new run that follow from its starting model. `values` are the settings so far."""
        suited = size_defaults(start.config.hidden_size, values["optimizer"], is_student=bool(values.get("teacher")))
        # A batch is only as long as its texts, so the model's limit costs short ones nothing.
        return {**suited, "max_length": start.config.max_length, **self.defaults}

    def with_settings(self, settings: ReadingSettings) -> Self:
        task = copy.copy(self)
        task.settings = settings
        task.reading = Reading(settings, rules=self.rules)
        return task

    def with_head(self, head: Head) -> Self:
        task = copy.copy(self)
        task.head = head
        return task

    def for_run(self, start: StartingPoint, settings: TrainSettings) -> Self:
        """The task as it trains from that model, with its teacher. It refuses settings with which it cannot work."""
        return self

    def identity(self, cache: str | None) -> dict[str, Any]:
        """What decides a run's result besides its settings, its starting model and its data."""
        teacher = self.teacher.identity(cache) if self.teacher else {"teacher": None}
        return {**teacher, **code_identity(self)}

    def epochs(self, defaults: Mapping[str, Any], steps_per_epoch: int) -> int:
        """The length of a run that names none."""
        has_floor = self.rules.trains_little_data_longer and not (self.head.known_labels or self.scores_its_start)
        return default_epochs(self.usual_epochs, defaults, len(self.head.labels), steps_per_epoch, has_floor)

    # From files to examples.

    @property
    def prepares_together(self) -> bool:
        """Whether the ranks share the preparing. Otherwise rank 0 does it, and the others wait."""
        return self.teacher is not None

    def find_files(self, patterns: Files, held_out: bool) -> list[Path]:
        return find_files(patterns)

    def prepare(
        self, data: DataFiles, start: StartingPoint, preparation: Preparation
    ) -> tuple[Self, StoredExamples, StoredExamples | None]:
        """The task with the head that the data calls for, the examples to train on, and those that are held out."""
        if data.eval and sum(map(size_of, data.train)) > _SLOW_TO_READ:
            self.glance_at(data.eval)
        task, items = self.survey(data.train, start, preparation)
        held_out = None
        if data.hold_out:
            items, held_out_items = split_items(task, items, data.hold_out)
            held_out = task.held_out_examples(held_out_items, preparation._replace(begun_store=None))
        elif data.eval:
            held_out = task.examples(data.eval, preparation.vocabulary, preparation.max_length, None, preparation.cache)
        return task, task.training_examples(items, preparation), held_out

    def examples(
        self, files: Files, vocabulary: Vocabulary, max_length: int, seed: int | None = 0, cache: str | None = None
    ) -> StoredExamples:
        """The examples of some files, for a task that has its head. Without a seed they are held-out ones."""
        paths = self.find_files(files, held_out=seed is None)
        preparation = Preparation(vocabulary, max_length, cache)
        if seed is None:
            return self.held_out_examples(self.items(paths, cache, held_out=True), preparation)
        return self.training_examples(self.items(paths, cache), preparation)

    def items(self, paths: Sequence[Path], cache: str | None, held_out: bool = False) -> Items:
        read = self.read_held_out if held_out else self.read
        return Items(paths, lambda: read(paths), self.reading, cache)

    def read_held_out(self, paths: Sequence[Path]) -> Iterable[Any]:
        return self.read(paths)

    def glance_at(self, held_out: Sequence[Path]) -> None:
        """Raises a fault in the first held-out records now, rather than after all the training files have been read."""
        quiet = copy.copy(self)
        quiet.reading = Reading(self.settings, quiet=True, rules=self.rules)
        take(_GLANCE, quiet.read_held_out(held_out))

    def survey(self, paths: Sequence[Path], start: StartingPoint, preparation: Preparation) -> tuple[Self, Items]:
        """Reads the training files once. Returns the task with the head that they call for, and their items."""
        items = self.items(paths, preparation.cache)
        before = self.starting_head(start)
        recipe = [code_of(self), self.settings.values(), start.vocabulary.digest, before and before.to_config()]
        found = items.survey(recipe, lambda each: self.describe_head(each, start).to_config())
        task = self.with_head(self.complete_head(self.head_type.from_config(found), start, preparation))
        if before and before.labels and len(task.head.labels) > 1 and self.rules.inherits_labels:
            task = inherit_labels(task, before, start)
        return task, items

    def complete_head(self, head: Head, start: StartingPoint, preparation: Preparation) -> Head:
        """The head with what every model of ours says: its task, class in transformers, length and settings."""
        return head.replace(
            task=self.name,
            architectures=[self.layout(start.family).architecture],
            max_length=preparation.max_length,
            settings={**own_settings(self.settings), **(head.settings or {})} or None,
        )

    def training_examples(self, items: Items, preparation: Preparation) -> StoredExamples:
        return row_examples(self, items, preparation, is_held_out=False)

    def held_out_examples(self, items: Items, preparation: Preparation) -> StoredExamples:
        return row_examples(self, items, preparation, is_held_out=True)

    def labels_in_paths(self, paths: Sequence[Path]) -> list[str]:
        """The labels that are in the files' paths rather than in their content."""
        return []

    def encode(self, items: Sequence[Any], tokenizer: Tokenizer, max_length: int, counts: Counts) -> list[list[Row]]:
        """Each item's rows, with their labels."""
        encoded = frame_items(self.pipeline(), [self.texts_of(item) for item in items], tokenizer, max_length, counts)
        for item, rows in zip(items, encoded, strict=True):
            self.add_labels(item, rows, counts)
        return encoded

    def encode_for_training(
        self, groups: Iterable[list[Any]], tokenizer: Tokenizer, max_length: int, counts: Counts, work: SharedWork
    ) -> Iterator[tuple[list[Any], list[list[Row]]]]:
        """Each group of training items with their rows, which may hold more than held-out ones do."""
        return ((group, self.encode(group, tokenizer, max_length, counts)) for group in groups)

    def synthetic_examples(self, count: int, preparation: Preparation) -> StoredExamples:
        """So many random examples of the greatest length."""
        raise UserError(f"The {self.name} task has no --synthetic-data.")

    def show_example(self, examples: Examples, vocabulary: Vocabulary, number: int = 0) -> str:
        """An example as the model sees it, for the log."""
        ids = np.array([number], np.int64)
        batch = examples.load(ids, int(examples.lengths(ids)[0]), 0)
        row = {name: values[0] for name, values in batch.items()}
        tokens, label = self.show_labels(row, [vocabulary.tokens[index] for index in row["input_ids"]])
        if len(tokens) > 2 * _TOKENS_SHOWN:
            tokens[_TOKENS_SHOWN:-_TOKENS_SHOWN] = ["..."]
        return " ".join(tokens) + (f" -> {label}" if label else "")

    # What a run takes over from its starting model.

    def starting_head(self, start: StartingPoint) -> Any:
        """The starting model's head, if it has one for this task."""
        return self.head_of(start.folder) if start.folder and self.has_head(start.folder) else None

    def starting_point(self, start: StartingPoint) -> StartingPoint:
        """The start with the architecture that is trained, which the data may have decided."""
        return start

    def inherited_rows(self, before: Head) -> dict[int, OldRow]:
        """For each label that the starting head knows, its row there."""
        return matching_rows(self.head.labels, before.labels)

    def initialize(self, model: Objective, start: StartingPoint) -> None:
        """Gives a new model the weights with which a run starts."""
        before = self.starting_head(start)
        name = self.layout(start.family).name
        is_whole = before is not None and self.head.continues(before) and _is_same_size(model, start.folder, name)
        start.initialize(model, () if is_whole else (f"{name}.",))
        if self.head.known_labels and start.folder and not start.begun_from:
            copy_rows(self.inherited_rows(before), start.folder, model.head)

    def warm_start(self, trainer: Trainer, train: StoredExamples) -> bool:
        """May fit a part of the model before the first step. If it has, that model competes with the trained ones."""
        return False

    @property
    def scores_its_start(self) -> bool:
        """Whether the starting model can be scored as it is. The run then compares its own score with that one."""
        return len(self.head.known_labels or ()) == len(self.head.labels) > 1

    @property
    def may_keep_its_start(self) -> bool:
        """Whether the starting model, if it scores best, is what the user has asked for."""
        return self.rules.start_competes

    # Scores.

    def scored_on(self, held_out: StoredExamples | None, is_trained: bool, best_metric: str | None) -> Self:
        """The task as a run scores it on these examples, which may be trained on. It refuses too few."""
        return self

    def score(self, trainer: Trainer, examples: StoredExamples, dataset: tf.data.Dataset, tune: bool) -> Evaluation:
        """Scores the held-out examples, of which each rank's `dataset` has a share."""
        assert isinstance(examples, RowExamples)
        return score_rows(self, trainer, examples, dataset, tune)

    def reduce(self, batch: Features, logits: Any) -> list[Any]:
        """What is kept of each held-out row's logits until all have been seen."""
        return reduce_rows(self.pipeline(), batch, logits)

    def results(self, reduced: Iterable[tuple[Any, Sequence[Any]]]) -> Iterator[Result]:
        """From items with their reduced rows to items with their answers."""
        pipeline = self.pipeline()
        for group in in_groups(reduced, _DECODED_AT_ONCE):
            answers = decode_items(pipeline, [rows for _, rows in group])
            yield from (Result(item, answer, rows) for (item, rows), answer in zip(group, answers, strict=True))

    def choosing_score(self, held_out: StoredExamples) -> str:
        """The score that chooses the best model, unless --best-metric names another."""
        return next(iter(self.score_names(held_out)), "loss")

    def baselines(self, train: StoredExamples, held_out: StoredExamples) -> dict[str, float]:
        """What a run would score without an encoder."""
        return {}

    def conclude(
        self, trainer: Trainer, train: StoredExamples, held_out: StoredExamples | None, found: Evaluation | None
    ) -> Evaluation | None:
        """Has the chosen model learn what takes no steps, and returns its scores then. Every rank calls it."""
        return found

    def finish(self, model: Objective, tuned: Mapping[str, Any]) -> Head:
        """Readies a trained model to be saved, and returns its head with what tuning has found."""
        return self.head.replace(**tuned)

    # A trained model.

    @classmethod
    def layout(cls, family: Family) -> HeadLayout:
        """How the head is stored."""
        if cls.head_kind:
            return family.head(cls.head_kind)
        return HeadLayout(family.architecture, cls.name, (f"{cls.name}.weight",))

    @classmethod
    def has_head(cls, folder: ModelFolder) -> bool:
        """Whether the weights in a folder are a model for this task."""
        if cls.head_kind and cls.head_kind not in folder.family.heads:
            return False
        layout = cls.layout(folder.family)
        # Classifiers and taggers name their weights alike, so config.json's word counts where it has one.
        named = folder.content.get("architectures") or [layout.architecture]
        return folder.weight_names.issuperset(layout.known_by) and layout.architecture in named

    @classmethod
    def head_of(cls, folder: ModelFolder) -> Any:
        head = cls.head_type.from_config(folder.content)
        if cls.head_kind == "span":  # transformers writes two labels for it, which mean nothing.
            return head.replace(labels=())
        shape = folder.weight_shape(f"{cls.layout(folder.family).name}.weight")
        if not (cls.head_kind and shape):
            return head
        names = folder.content.get("id2label", {})  # transformers may leave it out.
        return head.replace(labels=tuple(str(names.get(str(row), f"LABEL_{row}")) for row in range(shape[0])))

    @classmethod
    def settings_of(cls, folder: ModelFolder) -> dict[str, Any]:
        """The settings, `max_length` among them, with which a trained model is meant to be used."""
        head = Head.from_config(folder.content)
        return {"max_length": head.max_length or folder.config.max_length, **(head.settings or {})}

    def for_model(self, folder: ModelFolder) -> Self:
        """The task with the head of a trained model."""
        return self.with_head(self.head_of(folder))

    def served(self, folder: ModelFolder, max_length: int, settings: ExportSettings) -> Served:
        """The trained model with its pipeline, as `predict` runs it."""
        model = self.model(folder.config)
        folder.load_whole(model)
        return Served(model, folder.vocabulary(), self.pipeline(), max_length, settings)

    def exported(self, folder: ModelFolder, max_length: int, settings: ExportSettings) -> Served:
        """The same for a SavedModel, whose inputs and outputs cannot follow the request."""
        return self.served(folder, max_length, settings)

    def texts_in(self, record: Record, inputs: Sequence[str]) -> Sequence[str]:
        """The texts of a record to predict. `inputs` are the pipeline's."""
        return [record.text(name) for name in inputs]


def _is_same_size(model: Objective, folder: ModelFolder | None, head_name: str) -> bool:
    """Whether the model's head has the shape of the folder's."""
    stored = folder and folder.weight_shape(f"{head_name}.weight")
    if not (stored and isinstance(model, HeadModel)):
        return True
    return list(model.head.weight.shape) == list(stored)
