"""The families of encoders with their heads, and the folders in which they are kept."""

from tfbert.modeling.families.bert import BertConfig, BertEncoder, MaskedLMHead, Pooler, initialize_locally
from tfbert.modeling.folder import ModelFolder
from tfbert.modeling.writer import Card, save_model

__all__ = [
    "BertConfig",
    "BertEncoder",
    "Card",
    "MaskedLMHead",
    "ModelFolder",
    "Pooler",
    "initialize_locally",
    "save_model",
]
