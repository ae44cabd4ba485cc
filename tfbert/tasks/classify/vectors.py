"""The vectors that a classifier's last layer reads, for the rows of a store."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbert.backends import Inference
from tfbert.data.dataset import held_out_dataset
from tfbert.data.examples import Features
from tfbert.distributed import Communicator
from tfbert.modeling.layers import computing_in
from tfbert.serving.chunks import CHUNK_POSITIONS
from tfbert.tasks.classify.model import ClassifyModel
from tfbert.tasks.evaluation import require_numbers
from tfbert.tasks.rows import RowExamples
from tfbert.tf_internals import deterministic_ops
from tfbert.training import Losses, Objective, Trainer
from tfbert.training.objective import Batch

_MOST_ROWS = 256  # At once on a rank.


class Vectors(NamedTuple):
    values: np.ndarray  # [rows, hidden]
    labels: np.ndarray


class _Reading(Objective):
    """A classifier without its last layer."""

    def __init__(self, model: ClassifyModel) -> None:
        super().__init__()
        self.model = model

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {}

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        return Losses({}, outputs=self.model.vectors(batch))


class VectorReader:
    """Runs the model in float32, as it will be served. Every rank must call it, and does a share."""

    def __init__(self, model: ClassifyModel, ranks: Communicator) -> None:
        self._model = model
        self._ranks = ranks
        self._trainer = Trainer(_Reading(model), ranks, xla=False, scoring=Inference())

    def __call__(self, examples: RowExamples) -> Vectors:
        """In the order of the rows."""
        mine = []

        def collect(batch: Features, vectors: np.ndarray) -> None:
            is_real = batch["example_id"] >= 0
            mine.append((batch["example_id"][is_real], vectors[is_real], batch["label"][is_real]))

        longest = len(examples.histogram) - 1
        rows = min(max(CHUNK_POSITIONS // longest, 1), _MOST_ROWS)
        with deterministic_ops(False), computing_in(self._model, "float32"):
            self._trainer.evaluate(held_out_dataset(examples, rows, longest, self._ranks), collect=collect)
        parts = (part for share in self._ranks.gather(mine) for part in share)
        ids, vectors, labels = map(np.concatenate, zip(*parts, strict=True))
        require_numbers({"loss": vectors.sum()})
        order = np.argsort(ids)
        return Vectors(vectors[order], labels[order])
