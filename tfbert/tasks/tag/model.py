"""The head for single tokens."""

import tensorflow as tf

from tfbert.tasks.finetuning.model import HeadModel
from tfbert.training import Losses
from tfbert.training.objective import Batch


class TagModel(HeadModel):
    def call(self, inputs: Batch, training: bool = False) -> tf.Tensor:
        return self.project(self.encoder(inputs, training=training), inputs, training)

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"tag": tf.math.count_nonzero(batch["is_read"])}

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        logits = self(batch, training=training)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["tags"], logits)
        return Losses({"tag": tf.reduce_sum(losses * tf.cast(batch["is_read"], tf.float32))}, outputs=logits)
