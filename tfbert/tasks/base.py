"""What the workflows need of a task."""

import abc
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import tensorflow as tf

from tfbert.config import (
    BatchSettings,
    DataSettings,
    ExportSettings,
    ModelSettings,
    OptimizerSettings,
    ReadingSettings,
    TrainSettings,
    reading_defaults,
)
from tfbert.config.finetuning_defaults import default_epochs
from tfbert.data.examples import Examples, Features, StoredExamples
from tfbert.data.hold_out import HoldOut
from tfbert.data.store import Shard
from tfbert.errors import Diverged, UserError
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.reading import SKIPPED, Reading
from tfbert.serving import Served
from tfbert.serving.predictor import Predictor
from tfbert.storage.paths import Files, find_files
from tfbert.text import Vocabulary
from tfbert.training import Objective, Trainer

# The version of the rules by which a run's data decides its labels, its split, its length and the score that judges it,
# and by which thresholds are saved. A run keeps the one that it began with.
RULES = 2
_TOKENS_SHOWN = 30  # At each end of an example.


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    tuned: Mapping[str, Any] = {}  # What was fitted to the held-out data, to be saved with the model.
    predictions: Mapping[str, str] | None = None  # Where the task has an official format for them.
    details: Mapping[str, Any] = {}  # Those of `run_folder.DETAILS` that the task has.
    mistakes: Sequence[Mapping[str, Any]] | None = None  # A table's rows, the most confident first.
    doubt: str = ""  # A sign that the model has learnt nothing, as a sentence.
    intervals: Mapping[str, tuple[float, float]] = {}  # At 95%, for some of the scores; the main one first.
    guessing: Mapping[str, float] = {}  # What the best answer that ignores the text gets, where that is not 0.


class Task(abc.ABC):
    """Holds a task's own settings, and makes everything that depends on them.

    `examples` and `model` need a head: `surveyed` gives a task with one to train, and `with_head` with a given one.
    `survey` and `adopt` set the head in place.
    """

    name: ClassVar[str]
    settings_type: ClassVar[type[ReadingSettings]]
    default_epochs: ClassVar[int] = 3
    defaults: ClassVar[Mapping[str, Any]] = {}  # For the settings that the user leaves out, its own and its run's.
    prepares_together = False  # Ranks share the work. Otherwise rank 0 does it, and the others wait.
    example_name: ClassVar[str] = "sequences"  # What --total-batch-size counts.
    fresh_weights: tuple[str, ...] = ()  # Starts of the names of weights that must not be loaded.
    begun_store: str | None = None  # The name of the store on which its run began.
    rules = RULES

    def __init__(self, settings: ReadingSettings | None = None) -> None:
        self.settings = (settings or self.settings_type()).with_defaults(self.defaults)
        # What config.json says of the head. Keys that start with `tfbert_` are ours.
        self.head: dict[str, Any] = {}
        self.reading = Reading(self.settings)

    def with_head(self, head: Mapping[str, Any]) -> Self:
        task = copy.copy(self)
        task.head = dict(head)
        return task

    def defaults_for(
        self, data: DataSettings, model: ModelSettings, batch: BatchSettings, optimizer: OptimizerSettings
    ) -> dict[str, Any]:
        """The `defaults` of a new run, which may depend on what was given."""
        return dict(self.defaults)

    def defaults_from(self, start: StartingPoint, settings: TrainSettings) -> dict[str, Any]:
        """More defaults of a new run, which depend on its starting model."""
        return {}

    def epochs_for(self, defaults: Mapping[str, Any], steps_per_epoch: int) -> int:
        """The length of a run that names none."""
        labels, has_floor = len(self.head.get("id2label", ())), self.rules > 1 and self._starts_afresh
        return default_epochs(self.default_epochs, defaults, labels, steps_per_epoch, has_floor)

    @property
    def _starts_afresh(self) -> bool:
        return not self.scores_its_start

    def refuse_unsuitable(self, settings: TrainSettings) -> None:  # noqa: B027
        """Refuses settings of a run with which the task cannot work."""

    def own_identity(self, cache: str | None) -> dict[str, Any]:
        """What decides the result besides the settings, the starting model and the data."""
        return {}

    def find_data(self, patterns: Files, held_out: bool) -> list[Path]:
        return find_files(patterns)

    def suited_to(self, start: StartingPoint, defaults: Mapping[str, Any]) -> Self:
        """This task, with the `defaults` and any that the starting model calls for in place of what was not given."""
        task = self.with_head(self.head)
        task.settings = self.settings.with_defaults(defaults)
        return task

    def surveyed(self, paths: Sequence[Path], start: StartingPoint, max_length: int, cache: str | None) -> Self:
        """This task with the head that the training files call for."""
        task = self.with_head(self.head)
        task.survey(paths, max_length, start.folder)
        return task

    def survey(self, files: Files, max_length: int, start: ModelFolder | None = None) -> None:  # noqa: B027
        """Works out the head from the training files, and from the model that training starts from."""

    def glance_at(self, paths: Sequence[Path]) -> None:  # noqa: B027
        """Raises a fault in the first records of held-out files, which are read only after the training files."""

    def adopt(self, folder: ModelFolder) -> Self:
        """Takes on the head of a trained model."""
        return self

    @property
    def score_names(self) -> Sequence[str]:
        """The scores by which a best model may be chosen, besides the loss; the usual one first."""
        return ()

    def judged_by(self, held_out: StoredExamples) -> str | None:
        """The score that chooses the best model, where the data calls for another than the usual one."""
        return None

    @property
    def scores_its_start(self) -> bool:
        """Whether a starting model can be scored as it is. A run then compares its own score with that one."""
        return False

    def scores_of(self, held_out: StoredExamples) -> Sequence[str]:
        """The `score_names`, where they depend on the kind of held-out data."""
        return self.score_names

    @abc.abstractmethod
    def examples(
        self, files: Files, vocabulary: Vocabulary, max_length: int, seed: int | None = 0, cache: str | None = None
    ) -> StoredExamples:
        """Prepares the files if need be. The seed is None for held-out data, which is the same in every run."""

    def split(
        self, paths: Sequence[Path], vocabulary: Vocabulary, max_length: int, hold_out: HoldOut, cache: str | None
    ) -> tuple[StoredExamples, StoredExamples]:
        """The files' examples to train on, and those that are held out."""
        raise UserError(f"The {self.name} task has no --hold-out. Give --eval FILES.")

    def recipe(self, *parts: Any) -> list[Any]:
        """All that decides a store besides its files: these parts, and how the files are read."""
        values = {
            name: (getattr(self.settings, name), usual) for name, usual in reading_defaults(self.settings).items()
        }
        given = {name: value for name, (value, usual) in values.items() if value != usual}
        return [*parts, given] if given else [*parts]

    def counting_skipped(self, shards: Iterable[Shard], earlier: int = 0) -> Iterator[Shard]:
        """Adds the bad records to the last shard's totals, so that every later use of the store tells of them too.

        `earlier` is the count of a reading that has ended already.
        """
        if not self.settings.skip_bad_records:
            yield from shards
            return
        before, last = self.reading.skipped - earlier, None
        for shard in shards:
            yield from filter(None, [last])
            last = shard
        if last:
            yield last._replace(totals={**last.totals, SKIPPED: self.reading.skipped - before})

    def show_example(self, examples: StoredExamples, vocabulary: Vocabulary) -> str:
        return self._shown(examples, 0, vocabulary)

    def _shown(self, examples: Examples, number: int, vocabulary: Vocabulary) -> str:
        ids = np.array([number], np.int64)
        batch = examples.load(ids, int(examples.lengths(ids)[0]), 0)
        row = {name: values[0] for name, values in batch.items()}
        tokens, label = self._labelled(row, [vocabulary.tokens[index] for index in row["input_ids"]])
        if len(tokens) > 2 * _TOKENS_SHOWN:
            tokens[_TOKENS_SHOWN:-_TOKENS_SHOWN] = ["..."]
        return " ".join(tokens) + (f" -> {label}" if label else "")

    def _labelled(self, row: Features, tokens: list[str]) -> tuple[list[str], str]:
        """A row's tokens with their labels, and the label of the whole row."""
        return tokens, ""

    def synthetic_examples(
        self, count: int, vocabulary: Vocabulary, max_length: int, seed: int, cache: str | None
    ) -> StoredExamples:
        """So many random examples of `max_length`."""
        raise UserError(f"The {self.name} task has no --synthetic-data.")

    @abc.abstractmethod
    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> Objective:
        """A model with new weights, whose `encoder` is that of the config's family. `dtype` is a Keras policy."""

    def initialize(self, model: Objective, start: StartingPoint) -> None:
        """Gives a new model the weights with which a run starts."""
        start.initialize(model, self.fresh_weights)

    def finish(self, model: Objective, tuned: Mapping[str, Any]) -> Mapping[str, Any]:
        """Readies a trained model to be saved. Returns what its config.json is to say of the tuning."""
        return tuned

    def score(self, trainer: Trainer, examples: StoredExamples, dataset: tf.data.Dataset, tune: bool) -> Evaluation:
        """Scores over all ranks' shares of held-out examples. `tune` allows fitting thresholds to them."""
        return Evaluation(self._losses(trainer, dataset))

    def _losses(self, trainer: Trainer, dataset: tf.data.Dataset, collect: Callable[..., None] | None = None) -> Any:
        if math.isnan((losses := trainer.evaluate(dataset, collect=collect))["loss"]):
            raise Diverged(
                "The model's outputs are not numbers, so it has no scores. It has diverged, as from too high a "
                "--learning-rate, or needs --precision float32.",
                on_all_ranks=True,
            )
        return losses

    def baselines(self, train: StoredExamples, held_out: StoredExamples) -> dict[str, float]:
        """What guessing without a model scores."""
        return {}

    @classmethod
    @abc.abstractmethod
    def has_head(cls, folder: ModelFolder) -> bool:
        """Whether the weights in the folder are a model for this task."""

    @classmethod
    @abc.abstractmethod
    def settings_of(cls, folder: ModelFolder) -> dict[str, Any]:
        """The settings that follow from a trained model itself."""

    @abc.abstractmethod
    def predictor(self, folder: ModelFolder, max_length: int | None, top_k: int) -> Predictor:
        """`max_length` is by default the model's own; `top_k` is for filling masks."""

    def served(self, folder: ModelFolder, max_length: int | None, settings: ExportSettings) -> Served:
        """The trained model as graphs from strings to answers."""
        raise UserError(f"The {self.name} task cannot be exported.")
