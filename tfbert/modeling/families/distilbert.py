"""DistilBERT: BERT's layers without token types, under names of its own."""

import dataclasses
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tfbert.modeling.architecture import EncoderConfig, alias
from tfbert.modeling.encoder import Encoder
from tfbert.modeling.family import Family, HeadLayout
from tfbert.modeling.layers import Dense, NamedLayer
from tfbert.modeling.post_norm import Embeddings, LayerNames, TiedHead, TransformerLayer, modern_norm_names, sinusoids

_NAMES = LayerNames(
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    expand="ffn.lin1",
    contract="ffn.lin2",
    output_norm="output_layer_norm",
)


@dataclasses.dataclass(frozen=True)
class DistilBertConfig(EncoderConfig):
    model_type = "distilbert"
    fixed_keys: ClassVar = {"pruned_heads": {}}
    shape_keys = ("n_layers", "dim", "n_heads", "hidden_dim")
    type_vocab_size = 1
    layer_norm_eps = 1e-12

    vocab_size: int = 30522
    dim: int = 768
    n_layers: int = 6
    n_heads: int = 12
    hidden_dim: int = 3072
    activation: str = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.1
    qa_dropout: float = 0.1
    seq_classif_dropout: float = 0.2
    max_position_embeddings: int = 512
    sinusoidal_pos_embds: bool = False
    initializer_range: float = 0.02

    hidden_size = alias("dim")
    intermediate_size = alias("hidden_dim")
    hidden_act = alias("activation")
    num_hidden_layers = alias("n_layers")
    num_attention_heads = alias("n_heads")
    hidden_dropout_prob = alias("dropout")
    attention_probs_dropout_prob = alias("attention_dropout")

    def head_dropout(self, kind: str) -> float:
        return {"sequence": self.seq_classif_dropout, "span": self.qa_dropout}.get(kind, self.dropout)

    def check_pairs(self, remedy: str = "") -> None:
        """It takes pairs without token types: special tokens alone part the two texts."""


@keras.saving.register_keras_serializable("tfbert")
class DistilBertEncoder(Encoder):
    config_type = DistilBertConfig

    def __init__(
        self, config: DistilBertConfig, seed: int = 0, dtype: Any = None, name: str = "distilbert", **kwargs: Any
    ) -> None:
        super().__init__(config, name, seed, dtype, **kwargs)
        self.embeddings = Embeddings(has_types=False, **self.part("embeddings"))
        self.blocks = [
            TransformerLayer(_NAMES, drops_attention_output=False, **self.part(f"transformer.layer.{index}"))
            for index in range(config.n_layers)
        ]
        if config.sinusoidal_pos_embds:  # It says only how they start.
            self.embeddings.positions.assign(sinusoids(config.max_position_embeddings, config.dim, 10_000))


class PreClassifier(NamedLayer):
    def __init__(self, config: DistilBertConfig, seed: int = 0, dtype: Any = None) -> None:
        super().__init__(config, "before_classifier", seed, dtype)
        self.dense = Dense(config.dim, config.dim, **self.named("pre_classifier"))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(self.dense(x))


def masked_lm_head(config: DistilBertConfig, seed: int = 0, dtype: Any = None) -> TiedHead:
    return TiedHead(config, seed, dtype, ("vocab_transform", "vocab_layer_norm", "vocab_projector"), config.activation)


def weight_name(name: str) -> str:
    """Our name for a weight in a published file, where a bare encoder's weights have no prefix."""
    name = modern_norm_names(name)
    return f"distilbert.{name}" if name.startswith(("embeddings.", "transformer.")) else name


FAMILY = Family(
    title="DistilBERT",
    architecture="DistilBertModel",
    config=DistilBertConfig,
    encoder=DistilBertEncoder,
    heads={
        "sequence": HeadLayout(
            "DistilBertForSequenceClassification",
            "classifier",
            ("classifier.weight", "pre_classifier.weight"),
            PreClassifier,
            linear_at=0.5,
        ),
        "token": HeadLayout("DistilBertForTokenClassification", "classifier", ("classifier.weight",)),
        "span": HeadLayout("DistilBertForQuestionAnswering", "qa_outputs", ("qa_outputs.weight",)),
        "masked_lm": HeadLayout(
            "DistilBertForMaskedLM", "vocab_projector", ("vocab_transform.weight",), masked_lm_head
        ),
    },
    embeddings_prefix="distilbert.embeddings.",
    layers_prefix="distilbert.transformer.layer.",
    no_decay=(r"\.bias$", r"(LayerNorm|layer_norm)\.weight$"),
    redundant=r"embeddings\.position_ids$|^vocab_projector\.weight$",
    weight_name=weight_name,
    token_weights=("distilbert.embeddings.word_embeddings.weight", "vocab_projector.bias"),
    tied_decoder="vocab_projector.weight",
)
