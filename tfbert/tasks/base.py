"""What the workflows need of a task."""

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import tensorflow as tf

from tfbert.config import ExportSettings, Settings
from tfbert.data import Store
from tfbert.data.dataset import Features
from tfbert.errors import UserError
from tfbert.modeling import BertConfig, ModelFolder
from tfbert.readers.sources import Record
from tfbert.serving import Served
from tfbert.text import Vocabulary
from tfbert.training import Objective, Trainer

Files = str | Path | Sequence[str | Path]


class StoredExamples(abc.ABC):
    """`tfbert.data.Examples` that are kept in a prepared store."""

    def __init__(self, store: Store) -> None:
        self.store, self.histogram, self.lengths = store, store.histogram, store.lengths

    @abc.abstractmethod
    def load(self, ids: np.ndarray, length: int, epoch: int) -> Features: ...

    @abc.abstractmethod
    def describe(self) -> str:
        """What was found in the files, in a line."""


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    tuned: Mapping[str, Any] = {}  # What was fitted to the held-out data, to be saved with the model.
    predictions: Mapping[str, str] | None = None  # Where the task has an official format for them.


class Predictor(Protocol):
    def __call__(self, records: Sequence[Record], batch_size: int) -> list[dict[str, Any]]:
        """A prediction for each record."""

    def describe(self) -> str:
        """Counts of what was read and clipped so far."""


class Task(abc.ABC):
    """Holds a task's own settings, and makes everything that depends on them.

    Before `examples` and `model`, call `survey` to train, or `adopt` to use a trained model.
    """

    name: ClassVar[str]
    settings_type: ClassVar[type[Settings]]
    default_epochs: ClassVar[int] = 3
    fresh_weights: tuple[str, ...] = ()  # Starts of the names of weights that must not be loaded.

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or self.settings_type()
        # What config.json says of the head. Keys that start with `tfbert_` are ours.
        self.head: dict[str, Any] = {}

    def survey(self, files: Files, max_length: int, start: ModelFolder | None = None) -> None:  # noqa: B027
        """Works out the head from the training files, and from the model that training starts from."""

    def adopt(self, folder: ModelFolder) -> Self:
        """Takes on the head of a trained model."""
        return self

    @property
    def score_names(self) -> Sequence[str]:
        """The scores by which a best model may be chosen, besides the loss; the usual one first."""
        return ()

    @abc.abstractmethod
    def examples(
        self, files: Files, vocabulary: Vocabulary, max_length: int, seed: int | None = 0, cache: str | None = None
    ) -> StoredExamples:
        """Prepares the files if need be. The seed is None for held-out data, which is the same in every run."""

    def synthetic_examples(
        self, count: int, vocabulary: Vocabulary, max_length: int, seed: int, cache: str | None
    ) -> StoredExamples:
        """So many random examples of `max_length`."""
        raise UserError(f"The {self.name} task has no --synthetic-data.")

    @abc.abstractmethod
    def model(self, config: BertConfig, seed: int = 0, dtype: str = "float32") -> Objective:
        """A model with new weights, whose `encoder` is a BertEncoder. `dtype` is a Keras policy."""

    def score(self, trainer: Trainer, examples: StoredExamples, dataset: tf.data.Dataset, tune: bool) -> Evaluation:
        """Scores over all ranks' shares of held-out examples. `tune` allows fitting thresholds to them."""
        return Evaluation(trainer.evaluate(dataset))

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
