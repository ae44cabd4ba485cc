"""Learns a byte-level BPE tokenizer from text."""

import json
from collections.abc import Iterable, Iterator

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tfbert.console import log
from tfbert.errors import UserError
from tfbert.text.byte_tokens import BYTE_TOKENS
from tfbert.text.json_vocabulary import JsonVocabulary
from tfbert.text.vocabulary import CLS, MASK, SEP, SPECIAL_TOKENS
from tfbert.text.words import valid_text

_LONGEST_TOKEN = 64  # Bytes.


def learn_byte_pairs(texts: Iterable[str], size: int, cased: bool = True) -> JsonVocabulary:
    """Exactly `size` tokens, or fewer where the text has no more to give. It frames a text as BERT does."""
    if size < (least := len(SPECIAL_TOKENS) + len(BYTE_TOKENS)):
        raise UserError(f"--size must be at least {least}, for every byte and the special tokens.")
    library = tokenizers.Tokenizer(models.BPE())
    library.normalizer = normalizers.Sequence([normalizers.NFC(), *([] if cased else [normalizers.Lowercase()])])
    library.pre_tokenizer, library.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        show_progress=False,
        special_tokens=[tokenizers.AddedToken(token, lstrip=token == MASK, special=True) for token in SPECIAL_TOKENS],
        initial_alphabet=list(BYTE_TOKENS),
        max_token_length=_LONGEST_TOKEN,
    )
    library.train_from_iterator(_as_running_text(texts), trainer)
    library.post_processor = processors.BertProcessing(
        (SEP, SPECIAL_TOKENS.index(SEP)), (CLS, SPECIAL_TOKENS.index(CLS))
    )
    vocabulary = JsonVocabulary(json.loads(library.to_str()), {})
    if len(vocabulary) == least < size:
        raise UserError("The text holds no word to learn from.")
    if len(vocabulary) < size:
        log.warning(f"The text gives only {len(vocabulary):,} tokens, not {size:,}.")
    return vocabulary


def _as_running_text(texts: Iterable[str]) -> Iterator[str]:
    """Pre-training joins lines with spaces."""
    return (valid_text(text).replace("\n", " ") for text in texts)
