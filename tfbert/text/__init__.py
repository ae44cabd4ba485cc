"""The tokenizer and its vocabulary."""

from tfbert.text.learning import learn_vocabulary
from tfbert.text.protocols import Tokens
from tfbert.text.tokenizer import Tokenizer
from tfbert.text.vocabulary import Normalization, Vocabulary

__all__ = ["Normalization", "Tokenizer", "Tokens", "Vocabulary", "learn_vocabulary"]
