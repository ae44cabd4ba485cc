"""The encoder with one linear head."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.dropout import dropout, fold
from tfbert.modeling.families import family_of
from tfbert.modeling.layers import Dense
from tfbert.training import Objective
from tfbert.training.objective import Batch


class HeadModel(Objective):
    """`call` gives float32 logits, and `sum_losses` passes them on as its outputs.

    Args:
        config, seed, dtype: As for the encoder.
        head_name: The head's name in transformers.
        outputs: Logits for each vector that the head reads.
        description: What config.json says of the head.
    """

    def __init__(
        self, config: EncoderConfig, seed: int, dtype: str, head_name: str, outputs: int, description: Mapping[str, Any]
    ) -> None:
        super().__init__(name="finetuning", dtype=dtype)
        self.encoder = family_of(config).encoder(config, seed, dtype)
        self.head = Dense(config.hidden_size, outputs, config=config, name=head_name, seed=seed, dtype=dtype)
        self._describe = lambda: dict(description)  # Keras would wrap and track a dict.
        self.built = True

    def head_config(self) -> dict[str, Any]:
        return self._describe()

    def project(self, vectors: tf.Tensor, inputs: Batch, with_dropout: bool) -> tf.Tensor:
        """From [rows, n, hidden] to [rows, n, outputs]."""
        config, shape = self.encoder.config, tf.shape(vectors)
        if with_dropout:
            keys = fold(self.encoder.row_keys(inputs)[:, None], tf.range(shape[1]))
            vectors = dropout(vectors, keys, self.head.name, config.hidden_dropout_prob)
        logits = self.head(tf.reshape(vectors, [-1, config.hidden_size]))
        return tf.reshape(tf.cast(logits, tf.float32), [shape[0], shape[1], self.head.bias.shape[0]])
