"""What the families' encoders share. Activations are [tokens, hidden], so every projection is one plain product."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import tensorflow as tf

from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.dropout import fold
from tfbert.modeling.layers import NamedLayer
from tfbert.modeling.segments import PackedSegments, Segments
from tfbert.tf_internals import barrier, in_xla

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class Encoder(NamedLayer):
    """Token ids in, a vector for each token out.

    A family's encoder takes a config, a `seed` for the initial weights, and a Keras policy as its `dtype`.

    Attributes:
        embeddings: A layer from (ids, types, segments) to vectors, with the table of tokens as its `words`.
        blocks: Layers from (vectors, segments) to the vectors of all tokens, or of `segments.wanted`.
        recompute: If set before training starts, a layer's activations are computed again for its gradient.
    """

    config_type: ClassVar[type[EncoderConfig]]
    recompute = False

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
        rows = tf.shape(inputs["input_ids"])[0]
        length = tf.shape(inputs["input_ids"])[1]
        if positions is None:
            return tf.reshape(self.vectors(inputs, None, training), [rows, length, self.config.hidden_size])
        wanted = tf.reshape(tf.cast(positions, tf.int32) + tf.range(rows)[:, None] * length, [-1])
        x = self.vectors(inputs, wanted, training)
        return tf.reshape(x, [rows, tf.shape(positions)[1], self.config.hidden_size])

    def vectors(self, inputs: Mapping[str, tf.Tensor], wanted: tf.Tensor | None, training: bool) -> tf.Tensor:
        """The vectors [n, hidden] of all tokens, or of the `wanted` indices into [rows x length].

        Unless the batch is packed, equally many must be wanted of each row.
        """
        ids = tf.cast(inputs["input_ids"], tf.int32)
        types = tf.cast(inputs.get("token_type_ids", tf.zeros_like(ids)), tf.int32)
        keys = fold(self.row_keys(inputs)[:, None], tf.range(tf.shape(ids)[1])) if training else None
        segments = self._segments(inputs, keys)
        x = self.embeddings(segments.computed(ids), segments.computed(types), segments=segments)
        for block in self.blocks[:-1]:
            layer = functools.partial(block.__call__, segments=segments)
            x = _recomputed(layer, x) if self.recompute and training else layer(x)
        # The last layer's gradient comes next anyway, so its activations may as well stay.
        if wanted is not None:
            return self.finish(self.blocks[-1](x, segments=segments.only(wanted)))
        return segments.by_example(self.finish(self.blocks[-1](x, segments=segments)))

    def _segments(self, inputs: Mapping[str, tf.Tensor], keys: tf.Tensor | None) -> Segments:
        longest = self.backend.longest or self.config.max_length
        packing = self.backend.packing(inputs)
        if packing is None:
            return Segments(inputs, keys, self.backend, longest)
        return PackedSegments(inputs, keys, self.backend, longest, packing)

    def finish(self, x: tf.Tensor) -> tf.Tensor:
        """Whatever follows the last layer in a family, such as a final norm."""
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


def _recomputed(layer: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """`layer(x)`, of which the backward pass keeps only `x`. Dropout is a hash, so the second pass drops alike."""

    @tf.custom_gradient
    def forward(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def backward(upstream: tf.Tensor, variables: Sequence[tf.Variable] | None = None) -> Any:
            upstream = tf.convert_to_tensor(upstream)
            again = _not_before(upstream, x)
            with tf.GradientTape() as tape:
                tape.watch(again)
                result = layer(again)
            for_x, *for_variables = tape.gradient(result, [again, *(variables or ())], upstream)
            return (for_x, for_variables) if variables else for_x

        return layer(x), backward

    return forward(x)


def _not_before(upstream: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """`x`, such that no graph optimizer can take the second pass for the first, or run it before `upstream` exists."""
    if in_xla():
        return barrier(x, upstream)[0]
    with tf.control_dependencies([upstream]):
        return tf.identity(x)
