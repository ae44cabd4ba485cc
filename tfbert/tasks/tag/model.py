"""The head for single tokens."""

import tensorflow as tf

from tfbert.tasks.finetuning.model import HeadModel
from tfbert.training import Losses
from tfbert.training.objective import Batch

# A tagger that is read at words needs no tags for their later pieces, but transformers' `simple` strategy reads them.
_LATER_PIECE_WEIGHT = 0.1


class TagModel(HeadModel):
    def call(self, inputs: Batch, training: bool = False) -> tf.Tensor:
        return self.project(self.encoder(inputs, training=training), inputs, training)

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"tag": tf.math.count_nonzero(batch["is_read"])}

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        logits = self(batch, training=training)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["tags"], logits)
        weights = tf.cast(batch["is_read"], tf.float32)
        if "word_is_unit" in batch:  # Older stores tag no later pieces.
            weights *= tf.where(batch["word_is_unit"] > 0, 1.0, _LATER_PIECE_WEIGHT)
        return Losses({"tag": tf.reduce_sum(losses * weights)}, outputs=logits)
