"""RoBERTa and XLM-R: BERT's layers, with positions that begin after the padding's id, and other heads."""

import dataclasses
import functools
from typing import Any

import keras

from tfbert.errors import UserError
from tfbert.modeling.encoder import Encoder
from tfbert.modeling.families.bert import BertConfig
from tfbert.modeling.family import Family, HeadLayout
from tfbert.modeling.post_norm import Embeddings, TanhPooler, TiedHead, TransformerLayer, modern_norm_names


@dataclasses.dataclass(frozen=True)
class RobertaConfig(BertConfig):
    model_type = "roberta"
    first_token_keys = ("bos_token_id",)
    last_token_keys = ("eos_token_id",)

    vocab_size: int = 50265
    pad_token_id: int = 1
    classifier_dropout: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length < 1:
            raise UserError(f"Positions begin after pad_token_id {self.pad_token_id}, so the model has none.")

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def head_dropout(self, kind: str) -> float:
        stated = self.classifier_dropout is not None and kind != "span"
        return (self.classifier_dropout or 0) if stated else super().head_dropout(kind)

    def check_pairs(self, remedy: str = "") -> None:
        """It takes pairs without token types: special tokens alone part the two texts."""


@dataclasses.dataclass(frozen=True)
class XLMRobertaConfig(RobertaConfig):
    model_type = "xlm-roberta"

    vocab_size: int = 30522


@keras.saving.register_keras_serializable("tfbert")
class RobertaEncoder(Encoder):
    config_type = RobertaConfig

    def __init__(
        self, config: RobertaConfig, seed: int = 0, dtype: Any = None, name: str = "roberta", **kwargs: Any
    ) -> None:
        super().__init__(config, name, seed, dtype, **kwargs)
        self.embeddings = Embeddings(padding_id=config.pad_token_id, **self.part("embeddings"))
        self.blocks = [TransformerLayer(**self.part(f"encoder.layer.{i}")) for i in range(config.num_hidden_layers)]


def heads_of(prefix: str) -> dict[str, HeadLayout]:
    """RoBERTa's heads, for a family whose classes in transformers begin with `prefix`."""
    before_classifier = functools.partial(TanhPooler, name="classifier")
    masked_lm = functools.partial(TiedHead, names=("lm_head.dense", "lm_head.layer_norm", "lm_head"), activation="gelu")
    return {
        "sequence": HeadLayout(
            f"{prefix}ForSequenceClassification",
            "classifier.out_proj",
            ("classifier.out_proj.weight", "classifier.dense.weight"),
            before_classifier,
            drops_input=True,
        ),
        "token": HeadLayout(f"{prefix}ForTokenClassification", "classifier", ("classifier.weight",)),
        "span": HeadLayout(f"{prefix}ForQuestionAnswering", "qa_outputs", ("qa_outputs.weight",)),
        "masked_lm": HeadLayout(f"{prefix}ForMaskedLM", "lm_head", ("lm_head.dense.weight",), masked_lm),
    }


def weight_name(name: str, encoder: str = "roberta") -> str:
    """Our name for a weight in a published file, where a prefix may be missing and the decoder's bias has two names."""
    name = modern_norm_names(name).replace("lm_head.decoder.bias", "lm_head.bias")
    return f"{encoder}.{name}" if name.startswith(("embeddings.", "encoder.", "pooler.")) else name


FAMILY = Family(
    title="RoBERTa",
    architecture="RobertaModel",
    config=RobertaConfig,
    encoder=RobertaEncoder,
    heads=heads_of("Roberta"),
    embeddings_prefix="roberta.embeddings.",
    layers_prefix="roberta.encoder.layer.",
    no_decay=(r"\.bias$", r"\.(LayerNorm|layer_norm)\.weight$"),
    redundant=r"embeddings\.(position_ids|token_type_ids)$|^lm_head\.decoder\.",
    weight_name=weight_name,
    token_weights=("roberta.embeddings.word_embeddings.weight", "lm_head.bias"),
    tied_decoder="lm_head.decoder.weight",
)
XLM_FAMILY = FAMILY._replace(
    title="XLM-R", architecture="XLMRobertaModel", config=XLMRobertaConfig, heads=heads_of("XLMRoberta")
)
