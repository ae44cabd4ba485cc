"""What a model must offer in order to be trained."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfbert.backends import PLAIN, Backend

Batch = Mapping[str, tf.Tensor]


class Losses(NamedTuple):
    """What an objective gives for one micro-batch."""

    sums: dict[str, tf.Tensor]  # For each loss term, the float32 sum (never the mean) over the labels.
    hits: Mapping[str, tf.Tensor] = {}  # For terms that have an accuracy, how many labels were predicted rightly.
    outputs: Any = None  # A tensor with a row for each example, or a dict of such, for `Trainer.evaluate` to pass on.


class Objective(keras.Model):
    """An encoder with a head and its loss terms.

    It gives sums and counts, and leaves the division to the Trainer, which alone knows the whole batch.
    Rows of zeros fill short batches: they must add nothing to either.
    """

    backend: Backend = PLAIN

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.backend.forward(super().__call__, *inputs, **options)

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        """The number of labels of each term, from the batch alone. Features may have more leading dimensions."""
        raise NotImplementedError

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        """Runs the model on one micro-batch. Pass `batch` on to the encoder, since it holds the dropout keys."""
        raise NotImplementedError


class CoupledObjective(Objective):
    """An objective whose loss compares the vectors of a whole batch, and so is no sum over micro-batches.

    `call` gives a float32 vector for each row. Its examples are `tfbert.data.groups.GroupedExamples`.
    """

    dimensions: int

    def losses_and_gradient(self, vectors: tf.Tensor, whole: Batch) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """The loss terms of vectors [groups, width, dimensions], and the gradient of their sum by those vectors."""
        raise NotImplementedError

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {}

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        return Losses({}, outputs=self(batch, training=training))
