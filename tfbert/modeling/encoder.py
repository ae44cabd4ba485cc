"""What the families' encoders share. Activations are [tokens, hidden], so every projection is one plain product."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import tensorflow as tf

from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.dropout import fold
from tfbert.modeling.layers import NamedLayer
from tfbert.modeling.recomputing import recomputed
from tfbert.modeling.segments import PackedSegments, Segments

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class Encoder(NamedLayer):
    """Token ids in, a vector for each token out.

    A family's encoder takes a config, a `seed` for the initial weights, and a Keras policy as its `dtype`.

    Attributes:
        embeddings: A layer from (ids, types, segments) to vectors, with the table of tokens as its `words`.
        blocks: Layers from (vectors, segments) to the vectors of all tokens, or of `segments.wanted`.
        recompute: If set before training starts, a layer's activations are computed again for its gradient.
        longest: If set, no batch is longer, which spares short ones the graph for long texts.
    """

    config_type: ClassVar[type[EncoderConfig]]
    recompute = False
    longest: int | None = None

    def call(
        self, inputs: Mapping[str, tf.Tensor], positions: tf.Tensor | None = None, training: bool = False
    ) -> tf.Tensor:
        """Returns [rows, length, hidden], or [rows, n, hidden] for `positions` of shape [rows, n].

        Args:
            inputs: `input_ids` [rows, length]; optionally `attention_mask` and `token_type_ids` of that shape, and
                `dropout_key` [rows], which the Trainer adds. Without it, dropout draws from TensorFlow's generator.
                In a packed batch only real tokens are computed, and the vectors of padding mean nothing.
            positions: The tokens whose vectors will be read. The last layer then computes no others.
            training: Whether dropout applies.
        """
        rows, length = tf.shape(inputs["input_ids"])[0], tf.shape(inputs["input_ids"])[1]
        if positions is None:
            return tf.reshape(self.vectors(inputs, None, training), [rows, length, self.config.hidden_size])
        wanted = tf.reshape(tf.cast(positions, tf.int32) + tf.range(rows)[:, None] * length, [-1])
        x = self.vectors(inputs, wanted, training)
        return tf.reshape(x, [rows, tf.shape(positions)[1], self.config.hidden_size])

    def vectors(self, inputs: Mapping[str, tf.Tensor], wanted: tf.Tensor | None, training: bool) -> tf.Tensor:
        """[n, hidden] for all tokens, or for indices into [rows x length]: unless packed, equally many of each row."""
        ids = tf.cast(inputs["input_ids"], tf.int32)
        types = tf.cast(inputs.get("token_type_ids", tf.zeros_like(ids)), tf.int32)
        keys = fold(self.row_keys(inputs)[:, None], tf.range(tf.shape(ids)[1])) if training else None
        longest = self.longest or self.config.max_length
        segments = (PackedSegments if "packed_tokens" in inputs else Segments)(inputs, keys, longest)
        x = self.embeddings(segments.computed(ids), segments.computed(types), segments=segments)
        for block in self.blocks[:-1]:
            layer = functools.partial(block.__call__, segments=segments)
            x = recomputed(layer, x) if self.recompute and training else layer(x)
        # The last layer's gradient comes next anyway, so its activations may as well stay.
        if wanted is not None:
            return self.finish(self.blocks[-1](x, segments=segments.only(wanted)))
        return segments.by_example(self.finish(self.blocks[-1](x, segments=segments)))

    def finish(self, x: tf.Tensor) -> tf.Tensor:
        """What follows the last layer."""
        return x

    def row_keys(self, inputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """A dropout key for each row."""
        if "dropout_key" in inputs:
            return inputs["dropout_key"]
        return tf.random.uniform(tf.shape(inputs["input_ids"])[:1], maxval=2**31 - 1, dtype=tf.int32)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"config": dataclasses.asdict(self.config), "seed": self.seed}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        arguments = dict(config)
        return cls(cls.config_type(**arguments.pop("config")), **arguments)


def bound_length(model: Any, max_length: int) -> None:
    """Tells a model's encoder, before it is traced, that no batch will be longer."""
    if isinstance(encoder := getattr(model, "encoder", None), Encoder):
        encoder.longest = max_length
