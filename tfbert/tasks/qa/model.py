"""The span head and its two loss terms."""

import dataclasses

import tensorflow as tf

from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.tasks.head import Head, HeadModel
from tfbert.training import Losses
from tfbert.training.objective import Batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpanHead(Head):
    no_answer_threshold: float | None = None  # Only a model that may leave a question unanswered has one.


class QuestionAnsweringModel(HeadModel):
    """A window that does not hold the answer points at its first token.

    The span loss covers the windows of answerable questions. The answerability loss, for a model that may abstain,
    covers every window. Its logit is that token against all spans of the context, so it needs no weights of its own,
    and transformers' way of finding unanswerable questions works on the saved model.
    """

    def __init__(self, config: EncoderConfig, seed: int, dtype: str, head: SpanHead) -> None:
        super().__init__(config, seed, dtype, family_of(config).head("span").name, 2, head, "span")
        self.may_abstain = head.no_answer_threshold is not None

    def call(self, inputs: Batch, training: bool = False) -> tf.Tensor:
        """[rows, length, 2]: for an answer's first token, and for its last."""
        return self.project(self.encoder(inputs, training=training), inputs, training)

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        counts = {"span": tf.math.count_nonzero(batch["has_span"])}
        if self.may_abstain:
            counts["answerable"] = tf.math.count_nonzero(batch["attention_mask"][..., 0])
        return counts

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        logits = self(batch, training=training)
        # Only the first token and the context compete. With padding among them, the loss would depend on the bucket.
        in_context = tf.where(batch["token_ends"][..., None] > 0, logits, -1e4)
        no_answer = logits[:, 0]  # [rows, 2]
        any_answer = tf.reduce_logsumexp(in_context, axis=1)  # [rows, 2]
        targets = tf.one_hot(tf.stack([batch["answer_first"], batch["answer_last"]], 1), tf.shape(logits)[1], axis=1)
        span = tf.reduce_logsumexp(tf.stack([no_answer, any_answer]), axis=0) - tf.reduce_sum(logits * targets, 1)
        sums = {"span": tf.reduce_sum(tf.reduce_mean(span, 1) * tf.cast(batch["has_span"], tf.float32))}
        if self.may_abstain:
            holds_answer = tf.cast(batch["answer_first"] > 0, tf.float32)
            losses = tf.nn.sigmoid_cross_entropy_with_logits(holds_answer, tf.reduce_sum(any_answer - no_answer, 1))
            sums["answerable"] = tf.reduce_sum(losses * tf.cast(batch["attention_mask"][:, 0], tf.float32))
        return Losses(sums, outputs=logits)
