"""The encoder with the pooling of a sentence-transformers model, and its loss over a whole batch."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfbert.config import EmbedSettings
from tfbert.losses import Target, find_loss
from tfbert.losses.distillation import similarity_divergence
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.modeling.sentence_modules import SentenceModules
from tfbert.serving.embedding import Embedding
from tfbert.tasks.head import Head
from tfbert.training.objective import Batch, CoupledObjective

BLOCK = 256  # Texts that are compared with all others at once.


class EmbedModel(CoupledObjective):
    """An encoder whose tokens are pooled into a text's vector.

    Only the encoder learns. A starting model's Dense modules stay as they are.
    """

    def __init__(
        self,
        config: EncoderConfig,
        seed: int,
        dtype: str,
        modules: SentenceModules,
        settings: EmbedSettings,
        head: Head,
    ) -> None:
        super().__init__(name="embedding", dtype=dtype)
        self.encoder = family_of(config).encoder(config, seed, dtype)
        self.dimensions = modules.size(config.hidden_size)
        self.description = head
        self._pipeline = Embedding(modules)
        self._settings = settings
        self.built = True

    def head_config(self) -> dict[str, Any]:
        return self.description.to_config()

    def sentence_modules(self) -> SentenceModules:
        return self._pipeline.modules

    def call(self, inputs: Batch, training: bool = False) -> tf.Tensor:
        return self._pipeline.forward(self.encoder, inputs, training)

    def losses_and_gradient(self, vectors: tf.Tensor, whole: Batch) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        settings = self._settings
        groups, width, _ = vectors.shape
        teacher_weight = settings.teacher_weight if settings.teacher else 0.0
        losses = {}
        gradients = []

        def add_term(name: str, weight: float, function: Callable[..., tf.Tensor], scale: float, block: int) -> None:
            def at_all_sizes(vectors: tf.Tensor, rows: slice) -> tf.Tensor:
                sizes = sorted({self.dimensions, *settings.matryoshka_sizes})
                units = [tf.math.l2_normalize(vectors[..., :size], -1) for size in sizes]
                return tf.add_n([function(own, whole, scale, rows) for own in units])

            loss, gradient = in_blocks(at_all_sizes, vectors, block)
            losses[name] = weight * loss
            gradients.append(weight * gradient)

        if width > 1 and teacher_weight < 1:
            loss = find_loss(Target.SCORED_PAIRS if "score" in whole else Target.PAIRS, settings.loss)
            add_term(
                "pair", 1 - teacher_weight, loss.function, settings.scale, BLOCK if loss.is_sum_of_rows else groups
            )
        if teacher_weight:
            softened = settings.scale / settings.temperature
            add_term("teacher", teacher_weight, similarity_divergence, softened, max(BLOCK // width, 1))
        return losses, tf.add_n(gradients)


def in_blocks(
    loss: Callable[[tf.Tensor, slice], tf.Tensor], vectors: tf.Tensor, block: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """A loss and its gradient by the vectors, from `block` groups at a time, which bounds the memory."""

    def add_block(start: tf.Tensor, total: tf.Tensor, gradient: tf.Tensor) -> tuple[tf.Tensor, ...]:
        watched = tf.identity(vectors)
        with tf.GradientTape() as tape:
            tape.watch(watched)
            part = loss(watched, slice(start, start + block))
        found = tf.ensure_shape(tf.convert_to_tensor(tape.gradient(part, watched)), vectors.shape)
        return start + block, total + tf.ensure_shape(part, []), gradient + found

    nothing = (tf.constant(0), tf.zeros([]), tf.zeros_like(vectors))
    return tf.while_loop(lambda start, *_: start < vectors.shape[0], add_block, nothing, parallel_iterations=1)[1:]
