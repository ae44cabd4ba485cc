"""A reranker's head, its way from pairs to scores, and its losses."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfbert import files
from tfbert.losses import Loss
from tfbert.losses.binary_cross_entropy import binary_cross_entropy
from tfbert.losses.contrastive import EXCLUDED
from tfbert.losses.distillation import softened_divergence
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.modeling.sentence_modules import GENERAL
from tfbert.serving.chunks import Tensors
from tfbert.serving.pipeline import Pipeline
from tfbert.tasks.head import Head, HeadModel
from tfbert.tasks.teacher import Teacher
from tfbert.training import Losses
from tfbert.training.objective import Batch, CoupledObjective

SIGMOID = "torch.nn.modules.activation.Sigmoid"


def declared_activation(folder: ModelFolder) -> str | None:
    """What sentence-transformers' `CrossEncoder` puts on the logit, if the folder says so, as its versions have."""
    general = files.read_json(folder.path / GENERAL) if (folder.path / GENERAL).is_file() else {}
    if general.get("model_type") == "CrossEncoder":
        return general.get("activation_fn") or SIGMOID
    own = folder.content.get("sentence_transformers")
    named = own.get("activation_fn") if isinstance(own, dict) else None
    return named or folder.content.get("sbert_ce_default_activation_function")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RerankHead(Head):
    labels: tuple[str, ...] = ("LABEL_0",)
    activation: str = SIGMOID

    @property
    def gives_logits(self) -> bool:
        return self.activation.endswith("Identity")

    def to_config(self) -> dict[str, Any]:
        content = super().to_config()
        return content | {"sentence_transformers": {"activation_fn": content.pop("tfbert_activation")}}


class RerankPipeline(Pipeline):
    """A query and a document get a score: the logit, or its sigmoid."""

    task = "rerank"
    inputs = ("text", "text_pair")
    extras = ("logit",)

    def __init__(self, gives_logits: bool) -> None:
        self._gives_logits = gives_logits
        self.details = {"score": "logit" if gives_logits else "probability"}

    def decode(self, reduced: tf.Tensor, items: tf.Tensor, count: tf.Tensor | int) -> Tensors:
        logits = tf.cast(reduced[:, 0], tf.float64)
        return {"score": logits if self._gives_logits else tf.sigmoid(logits), "logit": logits}


class RerankModel(HeadModel):
    """It learns from each pair by itself. Its rows have a `label` from 0 to 1, and may have the `teacher`'s logit."""

    def __init__(
        self, config: EncoderConfig, seed: int, dtype: str, head: RerankHead, loss: Loss, teacher: Teacher | None
    ) -> None:
        super().__init__(config, seed, dtype, family_of(config).head("sequence").name, 1, head, "sequence")
        self._training_loss = loss
        self._teacher = teacher

    def call(self, inputs: Batch, training: bool = False) -> tf.Tensor:
        return tf.cast(self.head(self.vectors(inputs, training)), tf.float32)

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        pairs = tf.math.count_nonzero(batch["attention_mask"][..., 0])
        return {"label": pairs, "teacher": pairs} if "teacher" in batch else {"label": pairs}

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        logits = self(batch, training=training)
        is_real = tf.cast(batch["attention_mask"][:, 0], tf.float32)
        function = self._training_loss.function if training else binary_cross_entropy
        losses: Mapping[str, tf.Tensor] = {"label": function(batch["label"][:, None], logits)}
        if "teacher" in batch:  # Yes against no.
            sides = (tf.pad(values, [[0, 0], [0, 1]]) for values in (batch["teacher"][:, None], logits))
            losses = self._with_teacher(losses["label"], *sides)
        return Losses({name: tf.reduce_sum(is_real * each) for name, each in losses.items()}, outputs=logits)

    def _with_teacher(self, of_labels: tf.Tensor, wanted: tf.Tensor, found: tf.Tensor) -> Mapping[str, tf.Tensor]:
        assert self._teacher
        weight = self._teacher.weight
        distances = softened_divergence(wanted, found, self._teacher.temperature)
        return {"label": (1 - weight) * of_labels, "teacher": weight * distances}


class ListwiseModel(RerankModel, CoupledObjective):
    """It learns from each query's documents together, which may lie in any micro-batches on any ranks."""

    dimensions = 1

    def losses_and_gradient(self, vectors: tf.Tensor, whole: Batch) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        has_text = whole["has_text"] > 0
        is_list = tf.cast(has_text[:, 0], tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(vectors)
            logits = tf.where(has_text, vectors[..., 0], EXCLUDED)
            each: Mapping[str, tf.Tensor] = {"label": self._training_loss.function(whole["label"], logits)}
            if "teacher" in whole:
                each = self._with_teacher(each["label"], tf.where(has_text, whole["teacher"], EXCLUDED), logits)
            weights = tf.math.divide_no_nan(is_list, tf.reduce_sum(is_list))
            losses = {name: tf.reduce_sum(weights * values) for name, values in each.items()}
            total = tf.add_n(list(losses.values()))
        return losses, tape.gradient(total, vectors)
