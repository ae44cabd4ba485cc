"""Chinese words, for whole-word masking. The tokenizer parts every character, so only a corpus's spaces show them."""

import re
from collections.abc import Sequence

import numpy as np

from tfbert.text import Tokenizer, as_tensor

CHARACTER = "[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f]"
_SPACED = re.compile(rf"{CHARACTER}\s+{CHARACTER}")
_WORD = re.compile(f"{CHARACTER}+")
_LONGEST_WORD = 8  # A longer run of characters is a clause.


def joined_characters(sentences: Sequence[str], first_tokens: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """For each token of the sentences, 1 if it is a later character of a word."""
    joined = np.zeros(first_tokens[-1], np.uint8)
    spaced = [number for number, sentence in enumerate(sentences) if _SPACED.search(sentence)]
    if not spaced:
        return joined
    all_starts = tokenizer.tokenize_with_spans(as_tensor(sentences[number] for number in spaced)).starts.to_list()
    for number, starts in zip(spaced, all_starts, strict=True):
        words = (word for word in _WORD.finditer(sentences[number]) if len(word[0]) <= _LONGEST_WORD)
        later = {place for word in words for place in range(word.start() + 1, word.end())}
        joined[first_tokens[number] : first_tokens[number + 1]] = [start in later for start in starts]
    return joined
