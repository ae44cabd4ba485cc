"""The tokenizer and its vocabulary."""

from tfbert.text.adding import add_tokens, read_new_tokens
from tfbert.text.learning import learn_vocabulary
from tfbert.text.learning_bpe import learn_byte_pairs
from tfbert.text.loading import read_vocabulary
from tfbert.text.protocols import Tokens
from tfbert.text.template import Template
from tfbert.text.tokenizer import Tokenizer
from tfbert.text.vocabulary import Normalization, Vocabulary
from tfbert.text.words import as_tensor

__all__ = [
    "Normalization",
    "Template",
    "Tokenizer",
    "Tokens",
    "Vocabulary",
    "add_tokens",
    "as_tensor",
    "learn_byte_pairs",
    "learn_vocabulary",
    "read_new_tokens",
    "read_vocabulary",
]
