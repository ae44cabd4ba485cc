"""The head for whole sequences."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.modeling.layers import pool
from tfbert.tasks.classify.labels import LABEL_SCALE, LABEL_SHARES, MULTI_LABEL
from tfbert.tasks.finetuning.labels import KNOWN_LABELS, LABEL_COUNTS
from tfbert.tasks.finetuning.model import HeadModel
from tfbert.training import Losses
from tfbert.training.objective import Batch

_NEVER = -1e9  # A logit.


class _Labels(NamedTuple):
    """Masks over a head's labels. Training would unlearn one of which it sees no text, if that had part in the loss."""

    absent: np.ndarray  # The starting model knows them, and the training texts lack them.
    known: np.ndarray

    @classmethod
    def of(cls, head: Mapping[str, Any]) -> Self:
        known = np.isin(np.arange(len(head["id2label"])), head.get(KNOWN_LABELS, []))
        return cls(known & [name not in head.get(LABEL_COUNTS, {}) for name in head["id2label"].values()], known)


class ClassifyModel(HeadModel):
    """It reads the first token, or the mean of all. With one output it is a regression, perhaps in standard units."""

    def __init__(self, config: EncoderConfig, seed: int, dtype: str, head: Mapping[str, Any]) -> None:
        layout = family_of(config).head("sequence")
        super().__init__(config, seed, dtype, layout.name, len(head["id2label"]), head, "sequence")
        self._is_scaled, self._is_multi_label = LABEL_SCALE in head, head.get("problem_type") == MULTI_LABEL
        self._mean, self._spread = head.get(LABEL_SCALE, (0.0, 1.0))
        self._labels = _Labels.of(head)
        if LABEL_SHARES in head:  # Else its first steps would saturate the pooler, only to learn that labels are rare.
            assert self.head.bias is not None
            shares = np.array(head[LABEL_SHARES])
            self.head.bias.assign(np.log(shares / (1 - shares)))

    def stored_units(self) -> dict[str, tuple[float, float]]:
        """In a file the head gives the scores themselves, so that transformers does too."""
        units = {f"{self.head.name}.weight": (self._spread, 0.0), f"{self.head.name}.bias": (self._spread, self._mean)}
        return units if self._is_scaled else {}

    def move_thresholds_to_half(self, thresholds: Sequence[float]) -> None:
        """Shifts each label's logit, so that 0.5, which every library goes by, is where its threshold was."""
        assert self.head.bias is not None
        shares = np.clip(thresholds, 1e-15, 1 - 1e-15)
        self.head.bias.assign_sub(np.log(shares / (1 - shares)).astype(np.float32))

    def call(self, inputs: Batch, training: bool = False) -> tf.Tensor:
        if self.encoder.config.classifier_pooling == "mean":
            mask = inputs.get("attention_mask", tf.ones_like(inputs["input_ids"]))
            pooled = pool(self.encoder(inputs, training=training), mask, "mean")[:, None]
        else:
            pooled = self.encoder(inputs, positions=tf.zeros_like(inputs["input_ids"][:, :1]), training=training)
        logits = self.project(pooled, inputs, training)[:, 0]
        return logits * self._spread + self._mean if self._is_scaled else logits

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"label": tf.math.count_nonzero(batch["attention_mask"][..., 0])}

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        logits = self(batch, training=training)
        return Losses(
            {"label": self._label_loss(batch, logits, batch["attention_mask"][:, 0], training)}, outputs=logits
        )

    def _label_loss(self, batch: Batch, logits: tf.Tensor, has_label: tf.Tensor, training: bool) -> tf.Tensor:
        spares = training and self._labels.absent.any()
        if self._is_multi_label:
            marks = _unpacked(batch["label_bytes"], logits.shape[-1])
            logits = tf.where(self._labels.absent, _NEVER, logits) if spares else logits
            losses = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(marks, logits), 1)
        elif logits.shape[-1] == 1:
            errors = tf.where(has_label > 0, logits[:, 0] - batch["label"], 0.0)
            losses = tf.square(errors / self._spread if training else errors)
        else:
            labels, has_label = tf.maximum(batch["label"], 0), tf.where(batch["label"] < 0, 0, has_label)
            if spares:  # A new class must still learn to stand out from all others.
                logits = tf.where(tf.gather(self._labels.known, labels)[:, None] & self._labels.absent, _NEVER, logits)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        return tf.reduce_sum(losses * tf.cast(has_label, tf.float32))


class StudentModel(ClassifyModel):
    """Where a batch has the teacher's logits, a second term draws its own towards them (Hinton et al., 2015)."""

    def __init__(
        self, config: EncoderConfig, seed: int, dtype: str, head: Mapping[str, Any], weight: float, temperature: float
    ) -> None:
        super().__init__(config, seed, dtype, head)
        self._weight, self._temperature = weight, temperature

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        if "teacher_logits" not in batch:
            return super().count_labels(batch)
        # Both are means over all texts, so a label weighs the same however few others are in its batch.
        return dict.fromkeys(("label", "teacher"), super().count_labels(batch)["label"])

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        if "teacher_logits" not in batch:
            return super().sum_losses(batch, training)
        logits, real = self(batch, training=training), batch["attention_mask"][:, 0] > 0
        label = self._label_loss(batch, logits, batch["has_label"], training)
        teacher = tf.reduce_sum(self._distance(tf.where(real[:, None], logits, 0), batch["teacher_logits"]))
        return Losses({"label": (1 - self._weight) * label, "teacher": self._weight * teacher}, outputs=logits)

    def _distance(self, ours: tf.Tensor, theirs: tf.Tensor) -> tf.Tensor:
        """For each row: the squared error, or the KL divergence at the temperature, times that one's square."""
        if ours.shape[-1] == 1:
            return tf.square((ours - theirs)[:, 0] / self._spread)
        if self._is_multi_label:  # Each label is a choice between two.
            ours, theirs = (tf.stack([logits, tf.zeros_like(logits)], -1) for logits in (ours, theirs))
        ours, theirs = (tf.nn.log_softmax(logits / self._temperature) for logits in (ours, theirs))
        divergence = self._temperature**2 * tf.reduce_sum(tf.exp(theirs) * (theirs - ours), -1)
        return tf.reduce_mean(divergence, 1) if self._is_multi_label else divergence


def _unpacked(packed: tf.Tensor, count: int) -> tf.Tensor:
    """The reverse of `np.packbits`, as floats."""
    places = np.arange(count, dtype=np.int32)
    return tf.cast(tf.gather(packed, places // 8, axis=1) // (128 >> places % 8) % 2, tf.float32)
