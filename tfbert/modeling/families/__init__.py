"""The model families. Each is one module, and one line of `FAMILIES`."""

from collections.abc import Mapping
from typing import Any

from tfbert.config import PRESETS
from tfbert.errors import UserError
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import bert, distilbert, modernbert, mpnet, roberta
from tfbert.modeling.family import Family

FAMILIES: dict[str, Family] = {  # By the `model_type` of config.json.
    "bert": bert.FAMILY,
    "distilbert": distilbert.FAMILY,
    "modernbert": modernbert.FAMILY,
    "mpnet": mpnet.FAMILY,
    "roberta": roberta.FAMILY,
    "xlm-roberta": roberta.XLM_FAMILY,
}
DEFAULT_FAMILY = bert.FAMILY  # Of a config.json that names none.


def preset_config(name: str, vocab_size: int) -> bert.BertConfig | modernbert.ModernBertConfig:
    """The config of a model that --model names, such as `base` or `modern-tiny`."""
    preset = PRESETS[name]
    return (modernbert.ModernBertConfig if preset.is_modern else bert.BertConfig).preset(preset.size, vocab_size)


def family_of(config: EncoderConfig) -> Family:
    return FAMILIES[config.model_type]


def family_named_in(content: Mapping[str, Any], source: str) -> Family:
    """The family that the content of a config.json names. `source` stands for that file in messages."""
    kind = str(content.get("model_type", DEFAULT_FAMILY.config.model_type))
    if kind not in FAMILIES:
        raise UserError(f"{source} is a {kind!r} model, and tfbert loads only {', '.join(map(repr, FAMILIES))} models.")
    return FAMILIES[kind]
