"""The head for whole sequences."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.tasks.finetuning.model import HeadModel
from tfbert.training import Losses
from tfbert.training.objective import Batch


class ClassifyModel(HeadModel):
    """It reads the first token. With one output it is a regression."""

    def __init__(self, config: EncoderConfig, seed: int, dtype: str, head: Mapping[str, Any]) -> None:
        layout = family_of(config).head("sequence")
        super().__init__(config, seed, dtype, layout.name, len(head["id2label"]), head)
        self.pooler = layout.layer(config, seed, dtype) if layout.layer else tf.identity

    def call(self, inputs: Batch, training: bool = False) -> tf.Tensor:
        first = self.encoder(inputs, positions=tf.zeros_like(inputs["input_ids"][:, :1]), training=training)
        return self.project(self.pooler(first[:, 0])[:, None], inputs, training)[:, 0]

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"label": tf.math.count_nonzero(batch["attention_mask"][..., 0])}

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        logits = self(batch, training=training)
        if logits.shape[-1] == 1:
            losses = tf.square(logits[:, 0] - batch["label"])
        else:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)
        return Losses(
            {"label": tf.reduce_sum(losses * tf.cast(batch["attention_mask"][:, 0], tf.float32))}, outputs=logits
        )
