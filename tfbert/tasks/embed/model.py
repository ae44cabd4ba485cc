"""The encoder with the pooling of a sentence-transformers model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.modeling.sentence_modules import SentenceModules
from tfbert.serving.embedding import Embedding
from tfbert.tasks.embed import losses
from tfbert.training.objective import Batch, CoupledObjective


class LossSettings(NamedTuple):
    scale: float
    sizes: tuple[int, ...] = ()  # Matryoshka's, besides the whole vector.
    teacher_weight: float = 0.0
    temperature: float = 1.0


class EmbedModel(CoupledObjective):
    """Only the encoder learns. A starting model's Dense modules stay as they are."""

    def __init__(
        self,
        config: EncoderConfig,
        seed: int,
        dtype: str,
        modules: SentenceModules,
        loss: LossSettings,
        head: Mapping[str, Any],
    ) -> None:
        super().__init__(name="embedding", dtype=dtype)
        self.encoder = family_of(config).encoder(config, seed, dtype)
        self.dimensions, self._pipeline = modules.size(config.hidden_size), Embedding(modules)
        self._loss, self._describe = lambda: loss, lambda: dict(head)  # Keras would wrap and track their parts.
        self.built = True

    def head_config(self) -> dict[str, Any]:
        return self._describe()

    def sentence_modules(self) -> SentenceModules:
        return self._pipeline.modules

    def call(self, inputs: Batch, training: bool = False) -> tf.Tensor:
        return self._pipeline.forward(self.encoder, inputs, training)

    def losses_and_gradient(self, vectors: tf.Tensor, whole: Batch) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        scale, smaller, teacher_weight, temperature = self._loss()
        (groups, width, _), sizes = vectors.shape, sorted({self.dimensions, *smaller})
        terms = {}
        if width > 1 and teacher_weight < 1:
            kind, block = (losses.cosent, groups) if "score" in whole else (losses.contrastive, losses.BLOCK)
            terms["pair"] = 1 - teacher_weight, losses.in_blocks(kind(whole, scale, sizes), vectors, block)
        if teacher_weight:
            taught = losses.distillation(whole, scale / temperature, sizes)
            terms["teacher"] = teacher_weight, losses.in_blocks(taught, vectors, max(losses.BLOCK // width, 1))
        values = {name: weight * loss for name, (weight, (loss, _)) in terms.items()}
        return values, tf.add_n([weight * gradient for weight, (_, gradient) in terms.values()])
