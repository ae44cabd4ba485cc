"""The head for whole sequences."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.modeling.pooling import pool
from tfbert.tasks.classify.labels import LABEL_SCALE, LABEL_SHARES, MULTI_LABEL
from tfbert.tasks.finetuning.model import HeadModel
from tfbert.training import Losses
from tfbert.training.objective import Batch


class ClassifyModel(HeadModel):
    """It reads the first token, or the mean of all. With one output it is a regression, perhaps in standard units."""

    def __init__(self, config: EncoderConfig, seed: int, dtype: str, head: Mapping[str, Any]) -> None:
        layout = family_of(config).head("sequence")
        super().__init__(config, seed, dtype, layout.name, len(head["id2label"]), head, "sequence")
        self._is_scaled, self._is_multi_label = LABEL_SCALE in head, head.get("problem_type") == MULTI_LABEL
        self._mean, self._spread = head.get(LABEL_SCALE, (0.0, 1.0))
        if LABEL_SHARES in head:  # Else its first steps would saturate the pooler, only to learn that labels are rare.
            assert self.head.bias is not None
            shares = np.array(head[LABEL_SHARES])
            self.head.bias.assign(np.log(shares / (1 - shares)))

    def stored_units(self) -> dict[str, tuple[float, float]]:
        """In a file the head gives the scores themselves, so that transformers does too."""
        units = {f"{self.head.name}.weight": (self._spread, 0.0), f"{self.head.name}.bias": (self._spread, self._mean)}
        return units if self._is_scaled else {}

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
        if self._is_multi_label:
            marks = _unpacked(batch["label_bytes"], logits.shape[-1])
            losses = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(marks, logits), 1)
        elif logits.shape[-1] == 1:
            errors = tf.where(batch["attention_mask"][:, 0] > 0, logits[:, 0] - batch["label"], 0.0)
            losses = tf.square(errors / self._spread if training else errors)
        else:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)
        return Losses(
            {"label": tf.reduce_sum(losses * tf.cast(batch["attention_mask"][:, 0], tf.float32))}, outputs=logits
        )


def _unpacked(packed: tf.Tensor, count: int) -> tf.Tensor:
    """The reverse of `np.packbits`, as floats."""
    places = np.arange(count, dtype=np.int32)
    return tf.cast(tf.gather(packed, places // 8, axis=1) // (128 >> places % 8) % 2, tf.float32)
