"""Heads that sit on the encoder."""

from typing import Any

import tensorflow as tf

from tfbert.modeling.architecture import BertConfig
from tfbert.modeling.layers import BertLayer, Dense, LayerNorm, activate


class Pooler(BertLayer):
    """From the vectors of [CLS], [rows, hidden], to vectors for whole sequences."""

    def __init__(self, config: BertConfig, seed: int = 0, dtype: Any = None) -> None:
        super().__init__(config, "bert.pooler", seed, dtype)
        self.dense = Dense(config.hidden_size, config.hidden_size, **self.part("dense"))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.tanh(self.dense(x))


class MaskedLMHead(BertLayer):
    """From [tokens, hidden] to float32 logits [tokens, vocabulary], through the encoder's own word embeddings."""

    def __init__(self, config: BertConfig, seed: int = 0, dtype: Any = None) -> None:
        super().__init__(config, "cls.predictions", seed, dtype)
        self.dense = Dense(config.hidden_size, config.hidden_size, **self.part("transform.dense"))
        self.norm = LayerNorm(**self.part("transform.LayerNorm"))
        self.bias = self.parameter("bias", (config.vocab_size,), "zeros")

    def call(self, x: tf.Tensor, word_embeddings: tf.Tensor) -> tf.Tensor:
        x = self.norm(activate(self.dense(x), self.config.hidden_act))
        # Not `linear`: with so few tokens and so large a weight, its transpositions would cost more than they save.
        logits = tf.matmul(x, tf.cast(word_embeddings, x.dtype), transpose_b=True) + tf.cast(self.bias, x.dtype)
        return tf.cast(logits, tf.float32)
