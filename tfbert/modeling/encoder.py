"""The BERT encoder. Activations are kept as [tokens, hidden], so that every projection is one plain product."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import keras
import tensorflow as tf

from tfbert.modeling.architecture import BertConfig
from tfbert.modeling.dropout import dropout, fold
from tfbert.modeling.layers import BertLayer, Dense, LayerNorm, activate, linear
from tfbert.modeling.packing import Packing
from tfbert.modeling.products import product
from tfbert.modeling.recomputing import recomputed

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class Embeddings(BertLayer):
    def __init__(self, **part: Any) -> None:
        super().__init__(**part)
        config = self.config
        self.words = self.parameter("word_embeddings.weight", (config.vocab_size, config.hidden_size))
        self.positions = self.parameter(
            "position_embeddings.weight", (config.max_position_embeddings, config.hidden_size)
        )
        self.token_types = self.parameter("token_type_embeddings.weight", (config.type_vocab_size, config.hidden_size))
        self.norm = LayerNorm(**self.part("LayerNorm"))

    def call(
        self, ids: tf.Tensor, types: tf.Tensor, keys: tf.Tensor | None = None, positions: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Takes ids [rows, length], or of any shape with their `positions`."""
        x = tf.gather(self.words, ids)
        x += self.positions[: tf.shape(ids)[1]] if positions is None else tf.gather(self.positions, positions)
        x = tf.reshape(x, [-1, self.config.hidden_size])
        # A product, because the gradient of a lookup would scatter every token into the same two rows, one by one.
        x += tf.matmul(tf.one_hot(tf.reshape(types, [-1]), self.config.type_vocab_size), self.token_types)
        return dropout(self.norm(x), keys, self.name, self.config.hidden_dropout_prob)


class TransformerLayer(BertLayer):
    def __init__(self, **part: Any) -> None:
        super().__init__(**part)
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        # Three variables, joined at use: LAMB's trust ratio is per variable.
        self.query = Dense(hidden, hidden, **self.part("attention.self.query"))
        self.key = Dense(hidden, hidden, **self.part("attention.self.key"))
        self.value = Dense(hidden, hidden, **self.part("attention.self.value"))
        self.attention_output = Dense(hidden, hidden, **self.part("attention.output.dense"))
        self.attention_norm = LayerNorm(**self.part("attention.output.LayerNorm"))
        self.expand = Dense(hidden, inner, **self.part("intermediate.dense"))
        self.contract = Dense(inner, hidden, **self.part("output.dense"))
        self.output_norm = LayerNorm(**self.part("output.LayerNorm"))

    def call(
        self,
        x: tf.Tensor,
        padding: tf.Tensor,
        keys: tf.Tensor | None = None,
        wanted: tf.Tensor | None = None,
        packing: Packing | None = None,
    ) -> tf.Tensor:
        """Transforms x [tokens, hidden], or only the `wanted` tokens: unless packed, equally many of each row."""
        if wanted is None:
            query, key, value = _project(x, self.query, self.key, self.value)
        else:
            key, value = _project(x, self.key, self.value)
            x, keys = tf.gather(x, wanted), None if keys is None else tf.gather(keys, wanted)
            query = self.query(x)
        if packing is None:
            attended = self._attend(query, key, value, padding[:, None], keys)
        else:
            asking, places = packing.queries(wanted)
            query, key, value = (
                tf.gather(query, asking),
                tf.gather(key, packing.in_rows),
                tf.gather(value, packing.in_rows),
            )
            row_keys = None if keys is None else tf.gather(keys, asking)
            attended = tf.gather(self._attend(query, key, value, padding, row_keys, packing.key_positions), places)
        rate = self.config.hidden_dropout_prob
        x = self.attention_norm(x + dropout(self.attention_output(attended), keys, self.attention_output.name, rate))
        transformed = self.contract(activate(self.expand(x), self.config.hidden_act))
        return self.output_norm(x + dropout(transformed, keys, self.contract.name, rate))

    def _attend(
        self,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        padding: tf.Tensor,
        keys: tf.Tensor | None,
        key_positions: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """`padding` [rows, queries or 1, length] is added to the scores."""
        rows, heads = tf.shape(padding)[0], self.config.num_attention_heads
        width = self.config.hidden_size // heads

        def by_head(x: tf.Tensor) -> tf.Tensor:  # [rows, heads, tokens of a row, width]
            return tf.transpose(tf.reshape(x, [rows, -1, heads, width]), [0, 2, 1, 3])

        scores = product(by_head(query * width**-0.5), by_head(key), transpose_y=True, widens=True)
        weights = tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32) + padding[:, None]), value.dtype)
        if keys is not None:
            keys = fold(tf.reshape(keys, [rows, 1, -1]), tf.range(heads)[:, None])
        weights = dropout(weights, keys, self.name, self.config.attention_probs_dropout_prob, key_positions)
        attended = product(weights, by_head(value), transpose_y=False, widens=False)
        return tf.reshape(tf.transpose(attended, [0, 2, 1, 3]), [-1, heads * width])


def _project(x: tf.Tensor, *layers: Dense) -> list[tf.Tensor]:
    weight, bias = tf.concat([layer.weight for layer in layers], 0), tf.concat([layer.bias for layer in layers], 0)
    return tf.split(linear(x, weight, bias), len(layers), axis=1)


@keras.saving.register_keras_serializable("tfbert")
class BertEncoder(BertLayer):
    """Token ids in, a vector for each token out.

    Args:
        config: The architecture.
        seed: Decides the initial weights.
        dtype: A Keras policy: "float32", "mixed_bfloat16" or "mixed_float16".

    Attributes:
        recompute: If set before training starts, a layer's activations are computed again for its gradient.
    """

    recompute = False

    def __init__(self, config: BertConfig, seed: int = 0, dtype: Any = None, name: str = "bert", **kwargs: Any) -> None:
        super().__init__(config, name, seed, dtype, **kwargs)
        self.embeddings = Embeddings(**self.part("embeddings"))
        self.blocks = [TransformerLayer(**self.part(f"encoder.layer.{i}")) for i in range(config.num_hidden_layers)]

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
        keys = None
        if training:
            keys = tf.reshape(fold(self.row_keys(inputs)[:, None], tf.range(tf.shape(ids)[1])), [-1])
        if packing := Packing(inputs) if "packed_tokens" in inputs else None:
            padding = packing.padding
            keys, wanted = (
                None if keys is None else packing.run_of(keys),
                None if wanted is None else packing.find(wanted),
            )
            x = self.embeddings(packing.run_of(ids), packing.run_of(types), keys=keys, positions=packing.positions)
        else:
            # Finite, so that a row of nothing but padding still gives finite numbers.
            padding = -1e9 * (1 - tf.cast(inputs.get("attention_mask", tf.ones_like(ids)), tf.float32))
            x = self.embeddings(ids, types, keys=keys)
        for block in self.blocks:
            last = block is self.blocks[-1]
            layer = functools.partial(
                block.__call__, padding=padding, keys=keys, wanted=wanted if last else None, packing=packing
            )
            # The last layer's gradient comes next anyway, so its activations may as well stay.
            x = recomputed(layer, x) if self.recompute and training and not last else layer(x)
        return tf.gather(x, packing.find(tf.range(tf.size(ids)))) if packing and wanted is None else x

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
        return cls(BertConfig(**arguments.pop("config")), **arguments)
