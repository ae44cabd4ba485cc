"""The model for whole sequences, with the loss of its labels and that of its teacher."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfbert.losses import Target, find_loss
from tfbert.losses.distillation import softened_divergence
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.modeling.novelty import Novelty
from tfbert.tasks.classify.head import ClassifyHead
from tfbert.tasks.classify.linear import LinearHead
from tfbert.tasks.head import HeadModel
from tfbert.tasks.teacher import Teacher
from tfbert.training import Losses
from tfbert.training.objective import Batch

_NEVER = -1e9  # A logit.
_NEARLY_LINEAR = 0.25  # An activation is so for inputs of about this size.


class ClassifyModel(HeadModel):
    """It reads the first token, or the mean of all. `loss` names the one to train with, if not the usual one."""

    description: ClassifyHead
    novelty: Novelty | None  # Set for a model that abstains.

    def __init__(
        self,
        config: EncoderConfig,
        seed: int,
        dtype: str,
        head: ClassifyHead,
        loss: str | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        super().__init__(
            config, seed, dtype, family_of(config).head("sequence").name, len(head.labels), head, "sequence"
        )
        target = Target.CLASS
        if head.is_multi_label:
            target = Target.CLASSES
        elif head.is_regression:
            target = Target.SCORE
        self._training_loss = find_loss(target, loss)
        self._held_out_loss = find_loss(target)
        self._teacher = teacher
        self._mean, self._spread = head.label_scale or (0.0, 1.0)
        # Training would unlearn a label of the starting model's of which it sees no text, if that were in the loss.
        self._is_known = np.isin(np.arange(len(head.labels)), head.known_labels or [])
        self._is_absent = self._is_known & [name not in (head.label_counts or {}) for name in head.labels]
        if head.label_shares:  # Else its first steps would saturate the pooler, only to learn that labels are rare.
            assert self.head.bias is not None
            shares = np.array(head.label_shares)
            self.head.bias.assign(np.log(shares / (1 - shares)))
        if head.probed:  # Dropout would drown the small differences to which the head was fitted.
            self._rate = 0
        self.novelty = None

    def call(self, inputs: Batch, training: bool = False) -> tf.Tensor | dict[str, tf.Tensor]:
        """The logits. A model that abstains gives them as `logits`, beside each text's `distance`."""
        vectors = self.vectors(inputs, training)
        logits = tf.cast(self.head(vectors), tf.float32)
        if self.novelty:
            return {"logits": logits, "distance": self.novelty.distances(tf.cast(vectors, tf.float32))}
        return logits * self._spread + self._mean if self.description.label_scale else logits

    @property
    def linear_head(self) -> LinearHead:
        return LinearHead(np.array(self.head.weight), np.array(self.head.bias))

    def set_linear_head(self, head: LinearHead) -> None:
        for variable, values in zip(self.head.weights, head, strict=True):
            variable.assign(values.astype(np.float32))

    def pass_vectors_through(self) -> None:
        """Makes the layer before the last keep all that the encoder's vector holds."""
        assert self._before_head
        dense = self._before_head.dense
        dense.weight.assign(_NEARLY_LINEAR * np.eye(self.encoder.config.hidden_size, dtype=np.float32))
        if dense.bias is not None:
            dense.bias.assign(tf.fill(dense.bias.shape, family_of(self.encoder.config).head("sequence").linear_at))

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        texts = tf.math.count_nonzero(batch["attention_mask"][..., 0])
        # A student's terms are both means over all texts, so a label weighs the same however few its batch has.
        return {"label": texts, "teacher": texts} if "teacher_logits" in batch else {"label": texts}

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        outputs = self(batch, training=training)
        logits = outputs["logits"] if self.novelty else outputs
        is_real = batch["attention_mask"][:, 0] > 0
        if "teacher_logits" not in batch:  # Held-out batches have none.
            return Losses({"label": self._label_loss(batch, logits, is_real, training)}, outputs=outputs)
        assert self._teacher
        label = self._label_loss(batch, logits, batch["has_label"] > 0, training)
        distances = self._distances(batch["teacher_logits"], tf.where(is_real[:, None], logits, 0))
        weight = self._teacher.weight
        return Losses({"label": (1 - weight) * label, "teacher": weight * tf.reduce_sum(distances)}, outputs=logits)

    def _label_loss(self, batch: Batch, logits: tf.Tensor, has_label: tf.Tensor, training: bool) -> tf.Tensor:
        loss = self._training_loss if training else self._held_out_loss
        spares_absent = training and self._is_absent.any()
        if loss.target is Target.CLASSES:
            labels = _unpacked(batch["label_bytes"], logits.shape[-1])
            if spares_absent:
                logits = tf.where(self._is_absent, _NEVER, logits)
        elif loss.target is Target.SCORE:
            labels = batch["label"]
            logits = tf.where(has_label, logits[:, 0], labels)
            if training and self.description.label_scale:
                labels = (labels - self._mean) / self._spread
                logits = (logits - self._mean) / self._spread
        else:
            has_label &= batch["label"] >= 0  # -1 is a held-out label that the head lacks.
            labels = tf.maximum(batch["label"], 0)
            if spares_absent:  # Only for texts of known classes: a new one must learn to stand out from all others.
                logits = tf.where(tf.gather(self._is_known, labels)[:, None] & self._is_absent, _NEVER, logits)
        return tf.reduce_sum(loss.function(labels, logits) * tf.cast(has_label, tf.float32))

    def _distances(self, teacher: tf.Tensor, student: tf.Tensor) -> tf.Tensor:
        """For each row, how far the student's logits are from the teacher's."""
        assert self._teacher
        if self.description.is_regression:
            return tf.square((student - teacher)[:, 0] / self._spread)
        if not self.description.is_multi_label:
            return softened_divergence(teacher, student, self._teacher.temperature)
        yes_or_no = [tf.stack([logits, tf.zeros_like(logits)], -1) for logits in (teacher, student)]
        return tf.reduce_mean(softened_divergence(yes_or_no[0], yes_or_no[1], self._teacher.temperature), 1)

    def stored_units(self) -> dict[str, tuple[float, float]]:
        """The factor and the offset of weights in a file. There the head gives the scores themselves."""
        if not self.description.label_scale:
            return {}
        return {f"{self.head.name}.weight": (self._spread, 0.0), f"{self.head.name}.bias": (self._spread, self._mean)}

    def move_thresholds_to_half(self, thresholds: Sequence[float]) -> None:
        """Shifts each label's logit, so that 0.5, which every library goes by, is where its threshold was."""
        assert self.head.bias is not None
        shares = np.clip(thresholds, 1e-15, 1 - 1e-15)
        self.head.bias.assign_sub(np.log(shares / (1 - shares)).astype(np.float32))


def _unpacked(packed: tf.Tensor, count: int) -> tf.Tensor:
    """The reverse of `np.packbits`, as floats."""
    places = np.arange(count, dtype=np.int32)
    return tf.cast(tf.gather(packed, places // 8, axis=1) // (128 >> places % 8) % 2, tf.float32)
