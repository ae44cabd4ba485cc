"""Learns a WordPiece vocabulary from text."""

import collections
import math
from collections.abc import Callable, Iterable

import tensorflow as tf
from tensorflow_text.tools.wordpiece_vocab import wordpiece_tokenizer_learner_lib as learner

from tfbert.console import log
from tfbert.errors import UserError
from tfbert.streams import in_groups
from tfbert.text.vocabulary import CONTINUATION, SPECIAL_TOKENS, Normalization, Vocabulary
from tfbert.text.words import as_tensor, split_words

_MAX_WORD_LENGTH = 50
_MAX_DISTINCT_WORDS = 2_000_000  # Bounds memory: beyond it, the rarer half is forgotten.


def learn_vocabulary(texts: Iterable[str], size: int, cased: bool = False) -> Vocabulary:
    """A vocabulary of exactly `size` tokens, or fewer where the text has no more to give."""
    normalization = Normalization.for_casing(cased)
    counts = count_words(texts, lambda batch: split_words(batch, normalization).strings())
    words = learner.get_input_words(counts.most_common(), SPECIAL_TOKENS, _MAX_WORD_LENGTH)
    # Each character takes two tokens, one to begin a word and one to continue it. Leave a fifth for longer pieces.
    alphabet = learner.get_allowed_chars(words, (size - len(SPECIAL_TOKENS)) * 2 // 5)
    words = learner.filter_input_words(words, alphabet, -1)
    if not words:
        raise UserError(f"The text holds no word that a vocabulary of {size} tokens could spell.")

    learnt = _learn_at_least(words, size)
    # The learner lists pieces from the most frequent down. Cut its end, but never a character.
    letters = learner.extract_char_tokens(words)
    required = {*SPECIAL_TOKENS, *letters, *(CONTINUATION + letter for letter in letters)}
    kept = required.union([token for token in learnt if token not in required][: size - len(required)])
    if len(kept) < size:
        log.warning(f"The text gives only {len(kept):,} tokens, not {size:,}.")
    return Vocabulary([token for token in learnt if token in kept], normalization)


def _learn_at_least(words: list[tuple[str, int]], size: int) -> list[str]:
    """Searches for a count threshold that gives `size` tokens or a few more.

    The learner's own search bisects evenly and stops short of the size. A try takes seconds, and the size falls
    roughly as a power of the threshold, so guessing by that law needs about three tries instead of fifteen.
    """
    parameters = learner.Params(
        **dict.fromkeys(learner.Params._fields)
        | {"num_iterations": 4, "max_token_length": _MAX_WORD_LENGTH, "reserved_tokens": SPECIAL_TOKENS}
        | {"include_joiner_token": True, "joiner": CONTINUATION}
    )
    low, high = 1, sum(count for _, count in words)
    threshold = words[min(size // 2, len(words) - 1)][1]
    best = None
    while low <= high:
        tokens = learner.learn_with_thresh(words, threshold, parameters)
        if len(tokens) >= size:
            best, low = tokens, threshold + 1
            if len(tokens) <= 1.08 * size:
                break
        else:
            high = threshold - 1
        threshold = max(low, min(math.floor(threshold * (len(tokens) / (1.03 * size)) ** 1.4), high))
    return best or tokens


def count_words(texts: Iterable[str], split: Callable[[tf.Tensor], tf.Tensor]) -> collections.Counter[str]:
    """`split` gives all the words of a batch of texts."""

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def count(batch: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        distinct, _, counts = tf.unique_with_counts(split(batch))
        return distinct, counts

    totals: collections.Counter[str] = collections.Counter()
    for batch in in_groups(texts, 2**18, lambda text: len(text) + 1):
        distinct, counts = count(as_tensor(batch))
        totals.update(dict(zip(map(bytes.decode, distinct.numpy()), counts.numpy().tolist(), strict=True)))
        if len(totals) > _MAX_DISTINCT_WORDS:
            totals = collections.Counter(dict(totals.most_common(_MAX_DISTINCT_WORDS // 2)))
    return totals
