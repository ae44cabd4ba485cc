"""BERT: its config, its encoder, its heads and the names of its weights."""

import dataclasses
from typing import Any, ClassVar, Self

import keras

from tfbert.config import PRESET_SHAPES
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.encoder import Encoder
from tfbert.modeling.family import Family, HeadLayout
from tfbert.modeling.layers import seed_for
from tfbert.modeling.post_norm import Embeddings, TanhPooler, TiedHead, TransformerLayer, modern_norm_names, sinusoids


@dataclasses.dataclass(frozen=True)
class BertConfig(EncoderConfig):
    """The shape of a BERT model. The defaults are BERT-base's."""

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

    @classmethod
    def preset(cls, name: str, vocab_size: int) -> Self:
        """The config of one of the sizes tiny, mini, small, medium, base and large."""
        layers, hidden = PRESET_SHAPES[name]
        return cls(vocab_size, hidden, layers, num_attention_heads=hidden // 64, intermediate_size=4 * hidden)


@keras.saving.register_keras_serializable("tfbert")
class BertEncoder(Encoder):
    """BERT without a head: token ids in, a vector for each token out."""

    config_type = BertConfig

    def __init__(self, config: BertConfig, seed: int = 0, dtype: Any = None, name: str = "bert", **kwargs: Any) -> None:
        super().__init__(config, name, seed, dtype, **kwargs)
        self.embeddings = Embeddings(**self.part("embeddings"))
        self.blocks = [TransformerLayer(**self.part(f"encoder.layer.{i}")) for i in range(config.num_hidden_layers)]


class Pooler(TanhPooler):
    """The layer that makes a vector for a whole sequence of its first token's."""

    def __init__(self, config: BertConfig, seed: int = 0, dtype: Any = None) -> None:
        super().__init__(config, seed, dtype, "bert.pooler")


class MaskedLMHead(TiedHead):
    """The head that predicts masked tokens."""

    def __init__(self, config: BertConfig, seed: int = 0, dtype: Any = None) -> None:
        names = ("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions")
        super().__init__(config, seed, dtype, names, config.hidden_act)


def initialize_locally(encoder: BertEncoder) -> None:
    """Makes attention begin by looking at neighbours. The architecture and the saved format stay as they are.

    From BERT's own start attention is uniform, and a small model spends a long time at the loss of guessing by word
    frequency before it finds word order. Here positions start as sinusoids, which are alike for near positions, and
    each layer's queries and keys start equal, so that alike tokens attend to each other.
    """
    length, hidden = encoder.embeddings.positions.shape
    # Their root mean square, 0.06, is three times that of the word embeddings, so that position leads at first.
    encoder.embeddings.positions.assign(sinusoids(length, hidden, 100) * 0.06 * 2**0.5)
    for block in encoder.blocks:
        shared = keras.random.normal((hidden, hidden), stddev=hidden**-0.5, seed=seed_for(block.name, encoder.seed))
        block.query.weight.assign(shared)
        block.key.weight.assign(shared)


def weight_name(name: str) -> str:
    """Our name for a weight in a published file, where a bare encoder's weights have no prefix."""
    name = modern_norm_names(name)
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
    token_weights=("bert.embeddings.word_embeddings.weight", "cls.predictions.bias"),
)
