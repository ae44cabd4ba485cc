"""The layers of BERT, which RoBERTa, DistilBERT and MPNet have too, under other names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbert.modeling.attention import attend
from tfbert.modeling.dropout import dropout, site_key
from tfbert.modeling.layers import Dense, LayerNorm, NamedLayer
from tfbert.modeling.segments import Segments


class Embeddings(NamedLayer):
    """The sum of a token's, its position's and its type's embeddings, normalised.

    With a `padding_id`, positions count only the other tokens and begin after that number, as RoBERTa's do.
    """

    def __init__(self, has_types: bool = True, padding_id: int | None = None, **part: Any) -> None:
        super().__init__(**part)
        config = self.config
        self._padding_id = padding_id
        self.words = self.parameter("word_embeddings.weight", (config.vocab_size, config.hidden_size))
        self.positions = self.parameter(
            "position_embeddings.weight", (config.max_position_embeddings, config.hidden_size)
        )
        shape = (config.type_vocab_size, config.hidden_size)
        self.token_types = self.parameter("token_type_embeddings.weight", shape) if has_types else None
        self.norm = LayerNorm(**self.part("LayerNorm"))

    def call(self, ids: tf.Tensor, types: tf.Tensor, segments: Segments) -> tf.Tensor:
        x = self.backend.look_up(self.words, ids) + self._by_position(segments)
        x = tf.reshape(x, [-1, self.config.hidden_size])
        inputs = x, types, self.token_types, segments.keys
        return self.backend.stage("embeddings", self._finish, [self.norm], *inputs, kind=self.name)

    def _finish(self, x: tf.Tensor, types: tf.Tensor, table: tf.Tensor | None, keys: tf.Tensor | None) -> tf.Tensor:
        if table is not None:
            types = tf.reshape(types if self.config.type_vocab_size > 1 else 0 * types, [-1])
            # A product, because the gradient of a lookup would scatter every token into the same two rows, one by one.
            x += tf.matmul(tf.one_hot(types, self.config.type_vocab_size), table)
        return dropout(self.norm(x), keys, self.name, self.config.hidden_dropout_prob)

    def _by_position(self, segments: Segments) -> tf.Tensor:
        if self._padding_id is None:
            return segments.by_position(self.positions)
        counted = tf.cast(segments.ids != self._padding_id, tf.int32)
        return tf.gather(self.positions, segments.computed(tf.cumsum(counted, 1) * counted + self._padding_id))


class LayerNames(NamedTuple):
    """The names of a layer's parts in a checkpoint. The defaults are BERT's."""

    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    expand: str = "intermediate.dense"
    contract: str = "output.dense"
    output_norm: str = "output.LayerNorm"


_BERT_NAMES = LayerNames()


class TransformerLayer(NamedLayer):
    """Attention and a feed-forward layer, each followed by a residual sum and a norm.

    Args:
        names: What the family calls the parts.
        drops_attention_output: Whether dropout follows attention's last product.
        bias: Gives the bias by distance that `attend` adds to its scores, if the family has one.
    """

    def __init__(
        self,
        names: LayerNames = _BERT_NAMES,
        drops_attention_output: bool = True,
        bias: Callable[[], tf.Tensor | None] = lambda: None,
        **part: Any,
    ) -> None:
        super().__init__(**part)
        hidden = self.config.hidden_size
        inner = self.config.intermediate_size
        self._drops_attention_output = drops_attention_output
        self._bias = bias
        # Three variables, joined at use: LAMB's trust ratio is per variable.
        self.query = Dense(hidden, hidden, **self.part(names.query))
        self.key = Dense(hidden, hidden, **self.part(names.key))
        self.value = Dense(hidden, hidden, **self.part(names.value))
        self.attention_output = Dense(hidden, hidden, **self.part(names.attention_output))
        self.attention_norm = LayerNorm(**self.part(names.attention_norm))
        self.expand = Dense(hidden, inner, **self.part(names.expand))
        self.contract = Dense(inner, hidden, **self.part(names.contract))
        self.output_norm = LayerNorm(**self.part(names.output_norm))

    def call(self, x: tf.Tensor, segments: Segments) -> tf.Tensor:
        config = self.config
        asking = None if segments.wanted is None else segments.wanted_of(x)
        projections = [self.query, self.key, self.value]
        query, key, value = self.backend.stage("projections", self._project, projections, x, asking)
        rate = config.attention_probs_dropout_prob
        attended = attend(query, key, value, segments, config.num_attention_heads, rate, self.name, bias=self._bias())
        x = x if asking is None else asking
        inputs = x, attended, segments.keys, site_key(self.attention_output.name), site_key(self.contract.name)
        parts = self.attention_output, self.attention_norm, self.expand, self.contract, self.output_norm
        return self.backend.stage("after attention", self._after_attention, parts, *inputs)

    def _project(self, x: tf.Tensor, asking: tf.Tensor | None) -> list[tf.Tensor]:
        """The query, key and value. `asking` are the vectors of the tokens that need a query, where not all do."""
        if asking is None:
            return self.backend.project(x, self.query, self.key, self.value)
        return [self.query(asking), *self.backend.project(x, self.key, self.value)]

    def _after_attention(
        self, x: tf.Tensor, attended: tf.Tensor, keys: tf.Tensor | None, first_site: tf.Tensor, second_site: tf.Tensor
    ) -> tf.Tensor:
        rate = self.config.hidden_dropout_prob
        attended = self.attention_output(attended)
        if self._drops_attention_output:
            attended = dropout(attended, keys, first_site, rate)
        x = self.attention_norm(x + attended)
        transformed = self.contract(self.backend.activate(self.expand(x), self.config.hidden_act))
        return self.output_norm(x + dropout(transformed, keys, second_site, rate))


class TanhPooler(NamedLayer):
    """From the first tokens' vectors, [rows, hidden], to vectors for whole sequences."""

    def __init__(self, config: Any, seed: int, dtype: Any, name: str) -> None:
        super().__init__(config, name, seed, dtype)
        self.dense = Dense(config.hidden_size, config.hidden_size, **self.part("dense"))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.tanh(self.dense(x))


class TiedHead(NamedLayer):
    """From [tokens, hidden] to logits [tokens, vocabulary], through the encoder's own word embeddings.

    `names` are the whole names of its dense layer, its norm and its last layer.
    """

    def __init__(self, config: Any, seed: int, dtype: Any, names: tuple[str, str, str], activation: str) -> None:
        dense, norm, last = names
        super().__init__(config, last, seed, dtype)
        self.dense = Dense(config.hidden_size, config.hidden_size, **self.named(dense))
        self.norm = LayerNorm(**self.named(norm))
        self._activation = activation
        self.bias = self.parameter("bias", (config.vocab_size,), "zeros")

    def call(self, x: tf.Tensor, word_embeddings: tf.Tensor) -> tf.Tensor:
        x = self.norm(self.backend.activate(self.dense(x), self._activation))
        return self.backend.linear(x, word_embeddings, self.bias)


def sinusoids(length: int, width: int, base: float) -> np.ndarray:
    """The position embeddings [length, width] of the original Transformer."""
    features = np.arange(width)
    angles = np.arange(length)[:, None] * base ** (-(features // 2 * 2) / width)
    return np.where(features % 2, np.cos(angles), np.sin(angles))


def modern_norm_names(name: str) -> str:
    """A weight's name, with the gamma and beta of older checkpoints as weight and bias."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
