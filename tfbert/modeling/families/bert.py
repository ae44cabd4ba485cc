"""BERT: its config, its encoder, its heads and the names of its weights."""

import dataclasses
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from tfbert.config import PRESET_SHAPES
from tfbert.errors import UserError
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.attention import attend
from tfbert.modeling.dropout import dropout
from tfbert.modeling.encoder import Encoder
from tfbert.modeling.family import Family, HeadLayout
from tfbert.modeling.layers import ACTIVATIONS, Dense, LayerNorm, NamedLayer, activate, project, seed_for
from tfbert.modeling.segments import Segments


@dataclasses.dataclass(frozen=True)
class BertConfig(EncoderConfig):
    model_type = "bert"
    fixed_keys: ClassVar = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
        "pruned_heads": {},
    }

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_act not in ACTIVATIONS:
            raise UserError(f"hidden_act must be one of {', '.join(ACTIVATIONS)}, not {self.hidden_act!r}.")

    @classmethod
    def preset(cls, name: str, vocab_size: int) -> Self:
        """One of tiny, mini, small, medium, base and large."""
        layers, hidden = PRESET_SHAPES[name]
        return cls(vocab_size, hidden, layers, num_attention_heads=hidden // 64, intermediate_size=4 * hidden)


class Embeddings(NamedLayer):
    def __init__(self, **part: Any) -> None:
        super().__init__(**part)
        config = self.config
        self.words = self.parameter("word_embeddings.weight", (config.vocab_size, config.hidden_size))
        self.positions = self.parameter(
            "position_embeddings.weight", (config.max_position_embeddings, config.hidden_size)
        )
        self.token_types = self.parameter("token_type_embeddings.weight", (config.type_vocab_size, config.hidden_size))
        self.norm = LayerNorm(**self.part("LayerNorm"))

    def call(self, ids: tf.Tensor, types: tf.Tensor, segments: Segments) -> tf.Tensor:
        x = tf.gather(self.words, ids) + segments.by_position(self.positions)
        x = tf.reshape(x, [-1, self.config.hidden_size])
        # A product, because the gradient of a lookup would scatter every token into the same two rows, one by one.
        x += tf.matmul(tf.one_hot(tf.reshape(types, [-1]), self.config.type_vocab_size), self.token_types)
        return dropout(self.norm(x), segments.keys, self.name, self.config.hidden_dropout_prob)


class TransformerLayer(NamedLayer):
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

    def call(self, x: tf.Tensor, segments: Segments) -> tf.Tensor:
        config, keys, rate = self.config, segments.keys, self.config.hidden_dropout_prob
        if segments.wanted is None:
            query, key, value = project(x, self.query, self.key, self.value)
        else:
            key, value = project(x, self.key, self.value)
            query = self.query(x := tf.gather(x, segments.wanted))
        attended = attend(
            query, key, value, segments, config.num_attention_heads, config.attention_probs_dropout_prob, self.name
        )
        x = self.attention_norm(x + dropout(self.attention_output(attended), keys, self.attention_output.name, rate))
        transformed = self.contract(activate(self.expand(x), config.hidden_act))
        return self.output_norm(x + dropout(transformed, keys, self.contract.name, rate))


@keras.saving.register_keras_serializable("tfbert")
class BertEncoder(Encoder):
    config_type = BertConfig

    def __init__(self, config: BertConfig, seed: int = 0, dtype: Any = None, name: str = "bert", **kwargs: Any) -> None:
        super().__init__(config, name, seed, dtype, **kwargs)
        self.embeddings = Embeddings(**self.part("embeddings"))
        self.blocks = [TransformerLayer(**self.part(f"encoder.layer.{i}")) for i in range(config.num_hidden_layers)]


class Pooler(NamedLayer):
    """From the vectors of [CLS], [rows, hidden], to vectors for whole sequences."""

    def __init__(self, config: BertConfig, seed: int = 0, dtype: Any = None) -> None:
        super().__init__(config, "bert.pooler", seed, dtype)
        self.dense = Dense(config.hidden_size, config.hidden_size, **self.part("dense"))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.tanh(self.dense(x))


class MaskedLMHead(NamedLayer):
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


def initialize_locally(encoder: BertEncoder) -> None:
    """Makes attention begin by looking at neighbours. The architecture and the saved format stay as they are.

    From BERT's own start attention is uniform, and a small model spends a long time at the loss of guessing by word
    frequency before it finds word order. Here positions start as sinusoids, which are alike for near positions, and
    each layer's queries and keys start equal, so that alike tokens attend to each other.
    """
    length, hidden = encoder.embeddings.positions.shape
    features = np.arange(hidden)
    angles = np.arange(length)[:, None] * 100 ** (-(features // 2 * 2) / hidden)
    sinusoids = np.where(features % 2, np.cos(angles), np.sin(angles))
    # Their root mean square, 0.06, is three times that of the word embeddings, so that position leads at first.
    encoder.embeddings.positions.assign(sinusoids * 0.06 * 2**0.5)
    for block in encoder.blocks:
        shared = keras.random.normal((hidden, hidden), stddev=hidden**-0.5, seed=seed_for(block.name, encoder.seed))
        block.query.weight.assign(shared)
        block.key.weight.assign(shared)


def weight_name(name: str) -> str:
    """Older checkpoints say gamma and beta, and those of a bare encoder have no `bert.` prefix."""
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    return f"bert.{name}" if name.startswith(("embeddings.", "encoder.", "pooler.")) else name


FAMILY = Family(
    title="BERT",
    architecture="BertModel",
    config=BertConfig,
    encoder=BertEncoder,
    heads={
        "sequence": HeadLayout(
            "BertForSequenceClassification", "classifier", ("classifier.weight", "bert.pooler.dense.weight"), Pooler
        ),
        "token": HeadLayout("BertForTokenClassification", "classifier", ("classifier.weight",)),
        "span": HeadLayout("BertForQuestionAnswering", "qa_outputs", ("qa_outputs.weight",)),
        "masked_lm": HeadLayout(
            "BertForMaskedLM", "cls.predictions", ("cls.predictions.transform.dense.weight",), MaskedLMHead
        ),
        "next_sentence": HeadLayout(
            "BertForPreTraining", "cls.seq_relationship", ("cls.seq_relationship.weight",), Pooler
        ),
    },
    embeddings_prefix="bert.embeddings.",
    layers_prefix="bert.encoder.layer.",
    no_decay=(r"\.bias$", r"\.LayerNorm\.weight$"),
    redundant=r"embeddings\.(position_ids|token_type_ids)$|^cls\.predictions\.decoder\.",
    weight_name=weight_name,
    initialize_locally=initialize_locally,
)
