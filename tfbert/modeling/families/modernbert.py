"""ModernBERT: rotary positions, norms before each part, gated feed-forward layers, and mostly local attention."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from tfbert.config import PRESET_SHAPES
from tfbert.errors import UserError
from tfbert.modeling.architecture import EncoderConfig, alias
from tfbert.modeling.attention import attend
from tfbert.modeling.dropout import dropout, site_key
from tfbert.modeling.encoder import Encoder
from tfbert.modeling.family import Family, HeadLayout
from tfbert.modeling.layers import Dense, LayerNorm, NamedLayer
from tfbert.modeling.segments import Segments

_GLOBAL = "full_attention"
_LOCAL = "sliding_attention"
_THETA_KEYS = {_GLOBAL: "global_rope_theta", _LOCAL: "local_rope_theta"}
_LOCAL_SCORE = 6  # With --init local, the score of the neighbour at which a head looks.
_SLOWEST_LOCAL = 0.05  # The lowest frequency that serves to find it, in radians a token.


@dataclasses.dataclass(frozen=True)
class ModernBertConfig(EncoderConfig):
    """The shape of a ModernBERT model, under the keys that transformers 4 knows. The defaults are the base model's."""

    model_type = "modernbert"
    fixed_keys: ClassVar = {"decoder_bias": True, "rope_scaling": {}, "is_causal": False, "causal_mask": False}
    first_token_keys = ("bos_token_id", "cls_token_id")
    last_token_keys = ("eos_token_id", "sep_token_id")
    type_vocab_size = 1
    needs_tokenizer_json = True

    vocab_size: int = 50368
    hidden_size: int = 768
    num_hidden_layers: int = 22
    num_attention_heads: int = 12
    intermediate_size: int = 1152
    hidden_activation: str = "gelu"
    max_position_embeddings: int = 8192
    initializer_range: float = 0.02
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    classifier_bias: bool = False
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    mlp_dropout: float = 0.0
    classifier_dropout: float = 0.0
    classifier_activation: str = "gelu"
    classifier_pooling: str = "cls"
    local_attention: int = 128  # The width of a window, around its query.
    global_attn_every_n_layers: int = 3
    layer_types: tuple[str, ...] | None = None  # Each layer's kind of attention, in place of that rhythm.
    global_rope_theta: int | float = 160_000.0
    local_rope_theta: int | float = 10_000.0

    layer_norm_eps = alias("norm_eps")
    hidden_dropout_prob = alias("mlp_dropout")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classifier_pooling not in ("cls", "mean"):
            raise UserError(f"classifier_pooling must be cls or mean, not {self.classifier_pooling!r}.")
        if self.hidden_size // self.num_attention_heads % 2:
            raise UserError("Rotary positions need an even hidden_size for each of num_attention_heads.")
        for key in _THETA_KEYS.values():
            theta = getattr(self, key)
            if not isinstance(theta, int | float) or not 0 < theta < np.inf:
                raise UserError(f"{key} must be a positive number, not {theta!r}.")
        kinds = self.layer_types
        if kinds is not None:
            is_valid = isinstance(kinds, list | tuple) and all(kind in (_GLOBAL, _LOCAL) for kind in kinds)
            if not is_valid or len(kinds) != self.num_hidden_layers:
                raise UserError(f"layer_types must name {_GLOBAL} or {_LOCAL} for each layer, and is {kinds!r}.")
            object.__setattr__(self, "layer_types", tuple(kinds))

    @classmethod
    def preset(cls, name: str, vocab_size: int) -> Self:
        """The depth and width of BERT's size of that name, in the proportions of ModernBERT-base."""
        layers, hidden = PRESET_SHAPES[name]
        return cls(vocab_size, hidden, layers, hidden // 64, hidden * 3 // 2, classifier_pooling="mean")

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], source: str = "The config") -> Self:
        content = dict(content)
        ropes = content.get("rope_parameters") or {}
        for kind, rope in ropes.items() if isinstance(ropes, dict) else [("", ropes)]:
            is_plain = isinstance(rope, dict) and rope.keys() - {"rope_type"} == {"rope_theta"}
            if kind not in _THETA_KEYS or not is_plain or rope.get("rope_type", "default") != "default":
                raise UserError(f"{source} sets rope_parameters to {ropes!r}, which tfbert does not support.")
            content[_THETA_KEYS[kind]] = rope["rope_theta"]
        if content.get("local_rope_theta", 0) is None:
            content["local_rope_theta"] = content.get("global_rope_theta", cls.global_rope_theta)
        config = super().from_dict(content, source)
        if content.get("head_dim") not in (None, config.hidden_size // config.num_attention_heads):
            raise UserError(f"{source} sets head_dim to {content['head_dim']!r}, which tfbert does not support.")
        return config

    def is_global(self, layer: int) -> bool:
        return self.layer_types[layer] == _GLOBAL if self.layer_types else layer % self.global_attn_every_n_layers == 0

    @property
    def output_range(self) -> float:
        """The deviation with which weights start that write to the residual stream: the more layers, the smaller."""
        return self.initializer_range / (2 * self.num_hidden_layers) ** 0.5

    @property
    def head_range(self) -> float:
        return self.hidden_size**-0.5

    def head_dropout(self, kind: str) -> float:
        return self.classifier_dropout

    def check_pairs(self, remedy: str = "") -> None:
        """It takes pairs without token types: special tokens alone part the two texts."""


class Embeddings(NamedLayer):
    def __init__(self, **part: Any) -> None:
        super().__init__(**part)
        self.words = self.parameter("tok_embeddings.weight", (self.config.vocab_size, self.config.hidden_size))
        self.norm = LayerNorm(self.config.norm_bias, **self.part("norm"))

    def call(self, ids: tf.Tensor, types: tf.Tensor, segments: Segments) -> tf.Tensor:
        x = self.norm(self.backend.look_up(self.words, tf.reshape(ids, [-1])))
        x = tf.cast(x, tf.float32)  # Under every precision, as the residual stream grows past what float16 holds.
        return dropout(x, segments.keys, self.name, self.config.embedding_dropout)


class Block(NamedLayer):
    """One layer: attention with rotary positions, and a gated feed-forward layer, each after a norm."""

    def __init__(self, index: int, **part: Any) -> None:
        super().__init__(**part)
        config = self.config
        hidden = config.hidden_size
        inner = config.intermediate_size
        is_global = config.is_global(index)
        self._window = None if is_global else config.local_attention // 2
        self.theta = config.global_rope_theta if is_global else config.local_rope_theta
        self.attention_norm = LayerNorm(config.norm_bias, **self.part("attn_norm")) if index else None
        self.qkv = Dense(hidden, 3 * hidden, config.attention_bias, **self.part("attn.Wqkv"))
        self.attention_output = Dense(
            hidden, hidden, config.attention_bias, config.output_range, **self.part("attn.Wo")
        )
        self.mlp_norm = LayerNorm(config.norm_bias, **self.part("mlp_norm"))
        self.expand = Dense(hidden, 2 * inner, config.mlp_bias, **self.part("mlp.Wi"))
        self.contract = Dense(inner, hidden, config.mlp_bias, config.output_range, **self.part("mlp.Wo"))

    def call(self, x: tf.Tensor, segments: Segments) -> tf.Tensor:
        config = self.config
        before = [layer for layer in (self.qkv, self.attention_norm) if layer is not None]
        turns = segments.of_positions(_turns, config.hidden_size // config.num_attention_heads, self.theta)
        query, key, value = self.backend.stage("before attention", self._before_attention, before, x, *turns)
        how = config.num_attention_heads, config.attention_dropout, self.name, self._window
        if self._window is not None and segments.is_long:  # All queries in their windows cost less than some in a row.
            attended = segments.wanted_of(attend(query, key, value, segments.whole, *how))
        else:
            attended = attend(segments.wanted_of(query), key, value, segments, *how)
        after = self.attention_output, self.mlp_norm, self.expand, self.contract
        sites = site_key(self.attention_output.name), site_key(self.expand.name)
        inputs = segments.wanted_of(x), attended, segments.keys, *sites
        return self.backend.stage("after attention", self._after_attention, after, *inputs)

    def _before_attention(self, x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor) -> list[tf.Tensor]:
        normed = tf.cast(x, self.compute_dtype) if self.attention_norm is None else self.attention_norm(x)
        query, key, value = tf.split(self.qkv(normed), 3, axis=1)
        return [_rotate(query, cos, sin), _rotate(key, cos, sin), value]

    def _after_attention(
        self, x: tf.Tensor, attended: tf.Tensor, keys: tf.Tensor | None, first_site: tf.Tensor, second_site: tf.Tensor
    ) -> tf.Tensor:
        config = self.config
        x += tf.cast(dropout(self.attention_output(attended), keys, first_site, config.attention_dropout), tf.float32)
        inputs, gates = tf.split(self.expand(self.mlp_norm(x)), 2, axis=1)
        gated = self.backend.activate(inputs, config.hidden_activation) * gates
        return x + tf.cast(self.contract(dropout(gated, keys, second_site, config.mlp_dropout)), tf.float32)


def _frequencies(width: int, theta: float) -> np.ndarray:
    return 1 / (theta ** (np.arange(0, width, 2) / width)).astype(np.float32)  # Rounded as PyTorch does.


def _turns(positions: tf.Tensor, width: int, theta: float) -> tuple[tf.Tensor, tf.Tensor]:
    """[tokens, 1, width / 2]: the cosines and sines of angles that grow with position."""
    angles = tf.cast(positions, tf.float32)[:, None, None] * _frequencies(width, theta)
    return tf.cos(angles), tf.sin(angles)


def _rotate(x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor) -> tf.Tensor:
    """Turns each feature of a head's first half with its like in the second."""
    hidden = x.shape[-1]
    width = 2 * cos.shape[-1]
    first, second = tf.split(tf.reshape(tf.cast(x, tf.float32), [-1, hidden // width, width]), 2, axis=2)
    cos = tf.stop_gradient(cos)
    sin = tf.stop_gradient(sin)
    turned = tf.concat([first * cos - second * sin, second * cos + first * sin], 2)
    return tf.cast(tf.reshape(turned, [-1, hidden]), x.dtype)


@keras.saving.register_keras_serializable("tfbert")
class ModernBertEncoder(Encoder):
    config_type = ModernBertConfig

    def __init__(
        self, config: ModernBertConfig, seed: int = 0, dtype: Any = None, name: str = "model", **kwargs: Any
    ) -> None:
        super().__init__(config, name, seed, dtype, **kwargs)
        self.embeddings = Embeddings(**self.part("embeddings"))
        self.blocks = [Block(index, **self.part(f"layers.{index}")) for index in range(config.num_hidden_layers)]
        self.final_norm = LayerNorm(config.norm_bias, **self.part("final_norm"))

    def finish(self, x: tf.Tensor) -> tf.Tensor:
        return self.final_norm(x)


class PredictionHead(NamedLayer):
    """The layer with which every head begins, so that a classifier starts from the masked LM's."""

    def __init__(self, config: ModernBertConfig, seed: int = 0, dtype: Any = None) -> None:
        super().__init__(config, "head", seed, dtype)
        hidden = config.hidden_size
        self.dense = Dense(hidden, hidden, config.classifier_bias, config.output_range, **self.part("dense"))
        self.norm = LayerNorm(config.norm_bias, **self.part("norm"))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self.norm(self.backend.activate(self.dense(x), self.config.classifier_activation))


class MaskedLMHead(NamedLayer):
    def __init__(self, config: ModernBertConfig, seed: int = 0, dtype: Any = None) -> None:
        super().__init__(config, "decoder", seed, dtype)
        self.head = PredictionHead(config, seed, dtype)
        self.bias = self.parameter("bias", (config.vocab_size,), "zeros")

    def call(self, x: tf.Tensor, word_embeddings: tf.Tensor) -> tf.Tensor:
        return self.backend.linear(self.head(x), word_embeddings, self.bias)


def initialize_locally(encoder: ModernBertEncoder) -> None:
    """Makes each head begin by looking at one neighbour: 1 ahead, 1 back, 2 ahead and so on.

    Rotary positions turn constant queries and keys into scores that depend on distance alone, but the model has no
    biases to supply them. So all embeddings get one component in common, which changes no prediction, and each layer
    maps it to such a query and key.
    """
    config = encoder.config
    words = encoder.embeddings.words
    hidden = config.hidden_size
    heads = config.num_attention_heads
    common = np.resize([1.0, -1.0], hidden) / hidden**0.5  # Its mean is 0, so it passes the norms.

    def mapping_it_to(matrix: np.ndarray, wanted: Any) -> np.ndarray:
        return matrix + np.outer(wanted - matrix @ common, common)

    words.assign(mapping_it_to(words.numpy(), np.std(words.numpy()) * hidden**0.5))  # Half of a vector's energy.
    level = (hidden / 2) ** 0.5  # Of that component, after a norm.
    offsets = (np.arange(heads) // 2 + 1) * np.resize([1, -1], heads)
    for block in encoder.blocks:
        frequencies = _frequencies(hidden // heads, block.theta)
        is_fast = frequencies > _SLOWEST_LOCAL  # The other features are left to the tokens' content.
        sizes = is_fast * (_LOCAL_SCORE * (hidden // heads) ** 0.5 / is_fast.sum()) ** 0.5
        angles = np.stack([np.outer(offsets, frequencies), np.zeros((heads, len(frequencies)))])  # Queries and keys.
        turned = np.concatenate([sizes * np.cos(angles), sizes * np.sin(angles)], -1)
        block.qkv.weight.assign(mapping_it_to(block.qkv.weight.numpy(), np.pad(turned.ravel(), (0, hidden)) / level))


def weight_name(name: str) -> str:
    """Our name for a weight in a published file, where a bare encoder's weights have no prefix."""
    return f"model.{name}" if name.startswith(("embeddings.", "layers.", "final_norm.")) else name


def _classifier(task: str) -> HeadLayout:
    return HeadLayout(f"ModernBertFor{task}", "classifier", ("classifier.weight", "head.dense.weight"), PredictionHead)


FAMILY = Family(
    title="ModernBERT",
    architecture="ModernBertModel",
    config=ModernBertConfig,
    encoder=ModernBertEncoder,
    heads={
        "sequence": _classifier("SequenceClassification"),
        "token": _classifier("TokenClassification"),
        "span": _classifier("QuestionAnswering"),
        "masked_lm": HeadLayout(
            "ModernBertForMaskedLM", "decoder", ("decoder.bias", "head.dense.weight"), MaskedLMHead
        ),
    },
    embeddings_prefix="model.embeddings.",
    layers_prefix="model.layers.",
    no_decay=(r"\.bias$", r"norm\.weight$"),
    redundant=r"^decoder\.weight$",
    weight_name=weight_name,
    initialize_locally=initialize_locally,
    token_weights=("model.embeddings.tok_embeddings.weight", "decoder.bias"),
    tied_decoder="decoder.weight",
    shared_weights=("model.final_norm.",),
    fused_qkv=(r"\.Wqkv\.weight$",),
)
