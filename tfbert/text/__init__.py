"""The tokenizer and its vocabulary."""

from tfbert.text.framing import Template
from tfbert.text.learners import add_tokens, learn_byte_pairs, learn_vocabulary, read_new_tokens
from tfbert.text.loader import read_vocabulary
from tfbert.text.tokenizer import Tokenizer, Tokens, as_tensor
from tfbert.text.vocabulary import Normalization, Vocabulary

__all__ = ["Normalization", "Tokenizer", "Tokens", "Vocabulary", "learn_vocabulary"]
