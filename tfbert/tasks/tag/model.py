"""The head for single tokens."""

import dataclasses

import tensorflow as tf

from tfbert.losses import Target, find_loss
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.tasks.head import Head, HeadModel
from tfbert.training import Losses
from tfbert.training.objective import Batch

# A tagger that is read at words needs no tags for their later pieces, but transformers' `simple` strategy reads them.
_LATER_PIECE_WEIGHT = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class TagHead(Head):
    keep_tags: bool | None = None  # Whether the tags are as their files wrote them, rather than IOB2.
    label_word_parts: bool | None = None  # Whether every part of a split word was given a tag.
    tag_unit: str | None = None  # A value of `Unit`.


class TagModel(HeadModel):
    def __init__(self, config: EncoderConfig, seed: int, dtype: str, head: TagHead, loss: str | None = None) -> None:
        super().__init__(config, seed, dtype, family_of(config).head("token").name, len(head.labels), head, "token")
        self._training_loss = find_loss(Target.CLASS, loss)
        self._held_out_loss = find_loss(Target.CLASS)

    def call(self, inputs: Batch, training: bool = False) -> tf.Tensor:
        return self.project(self.encoder(inputs, training=training), inputs, training)

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"tag": tf.math.count_nonzero(batch["is_read"])}

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        logits = self(batch, training=training)
        loss = self._training_loss if training else self._held_out_loss
        weights = tf.cast(batch["is_read"], tf.float32)
        if "word_is_unit" in batch:  # A store of version 1 lacks it, and tags no later pieces.
            weights *= tf.where(batch["word_is_unit"] > 0, 1.0, _LATER_PIECE_WEIGHT)
        return Losses({"tag": tf.reduce_sum(loss.function(batch["tags"], logits) * weights)}, outputs=logits)
