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
        kind: Names one of the family's heads, which may have a layer before the last, and a dropout rate of its own.
    """

    def __init__(
        self,
        config: EncoderConfig,
        seed: int,
        dtype: str,
        head_name: str,
        outputs: int,
        description: Mapping[str, Any],
        kind: str | None = None,
    ) -> None:
        super().__init__(name="finetuning", dtype=dtype)
        family, part = family_of(config), {"config": config, "name": head_name, "seed": seed, "dtype": dtype}
        self.encoder = family.encoder(config, seed, dtype)
        self.head = Dense(config.hidden_size, outputs, True, config.head_range, **part)
        layout = family.head(kind) if kind else None
        self._before_head = layout.layer(config, seed, dtype) if layout and layout.layer else None
        self._drops_twice, self._rate = bool(layout and layout.drops_input), config.head_dropout(kind or "token")
        self._describe = lambda: dict(description)  # Keras would wrap and track a dict.
        self.built = True

    def head_config(self) -> dict[str, Any]:
        return self._describe()

    def project(self, vectors: tf.Tensor, inputs: Batch, with_dropout: bool) -> tf.Tensor:
        """From [rows, n, hidden] to [rows, n, outputs]."""
        shape, keys = tf.shape(vectors), None
        x = tf.cast(tf.reshape(vectors, [-1, self.encoder.config.hidden_size]), self.compute_dtype)
        if with_dropout and self._rate:
            keys = tf.reshape(fold(self.encoder.row_keys(inputs)[:, None], tf.range(shape[1])), [-1])
        if self._before_head is not None:
            x = self._before_head(dropout(x, keys, self._before_head.name, self._rate) if self._drops_twice else x)
        logits = self.head(dropout(x, keys, self.head.name, self._rate))
        return tf.reshape(tf.cast(logits, tf.float32), [shape[0], shape[1], self.head.weight.shape[0]])
