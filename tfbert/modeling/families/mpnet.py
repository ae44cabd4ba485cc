"""MPNet: RoBERTa without token types, and with one bias by distance that every layer adds to its scores."""

import dataclasses
import functools
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.encoder import Encoder
from tfbert.modeling.families import roberta
from tfbert.modeling.family import Family
from tfbert.modeling.post_norm import Embeddings, LayerNames, TransformerLayer

_PADDING_ID = 1  # Whatever the tokenizer pads with.
_BUCKETS = 32
_REACH = 128
_NAMES = LayerNames(
    "attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o", "attention.LayerNorm"
)


@dataclasses.dataclass(frozen=True)
class MPNetConfig(EncoderConfig):
    model_type = "mpnet"
    fixed_keys: ClassVar = {"relative_attention_num_buckets": _BUCKETS, "pruned_heads": {}}
    first_token_keys = ("bos_token_id",)
    last_token_keys = ("eos_token_id",)
    type_vocab_size = 1

    vocab_size: int = 30527
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - _PADDING_ID - 1

    def check_pairs(self, remedy: str = "") -> None:
        """It takes pairs without token types: special tokens alone part the two texts."""


def _buckets() -> np.ndarray:
    """The bucket of each distance from a query to a key. Each way, half are exact and the rest widen to the reach."""
    distances = np.arange(-_REACH, _REACH + 1)
    exact = _BUCKETS // 4
    # The least distance in each wide bucket. A whole number that is one must not be rounded up.
    edges = np.ceil(exact * (_REACH / exact) ** (np.arange(1, exact) / exact) - 1e-6)
    one_way = np.minimum(np.abs(distances), exact) + np.searchsorted(edges, np.abs(distances), side="right")
    return one_way + (distances > 0) * _BUCKETS // 2


@keras.saving.register_keras_serializable("tfbert")
class MPNetEncoder(Encoder):
    config_type = MPNetConfig

    def __init__(
        self, config: MPNetConfig, seed: int = 0, dtype: Any = None, name: str = "mpnet", **kwargs: Any
    ) -> None:
        super().__init__(config, name, seed, dtype, **kwargs)
        self.embeddings = Embeddings(has_types=False, padding_id=_PADDING_ID, **self.part("embeddings"))
        self.biases = self.parameter("encoder.relative_attention_bias.weight", (_BUCKETS, config.num_attention_heads))
        self.blocks = [
            TransformerLayer(_NAMES, bias=self._bias_by_distance, **self.part(f"encoder.layer.{index}"))
            for index in range(config.num_hidden_layers)
        ]

    def _bias_by_distance(self) -> tf.Tensor:
        return tf.matmul(tf.one_hot(_buckets(), _BUCKETS), self.biases)


FAMILY = Family(
    title="MPNet",
    architecture="MPNetModel",
    config=MPNetConfig,
    encoder=MPNetEncoder,
    heads=roberta.heads_of("MPNet"),
    embeddings_prefix="mpnet.embeddings.",
    layers_prefix="mpnet.encoder.layer.",
    no_decay=(*roberta.FAMILY.no_decay, r"relative_attention_bias"),
    redundant=roberta.FAMILY.redundant,
    weight_name=functools.partial(roberta.weight_name, encoder="mpnet"),
    token_weights=("mpnet.embeddings.word_embeddings.weight", "lm_head.bias"),
    tied_decoder=roberta.FAMILY.tied_decoder,
    shared_weights=("mpnet.encoder.relative_attention_bias.weight",),
)
