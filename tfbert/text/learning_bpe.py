"""Learns a byte-level BPE tokenizer from text."""

import collections
import heapq
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tfbert.console import log
from tfbert.errors import UserError
from tfbert.text.byte_tokens import BYTE_TOKENS
from tfbert.text.json_tokenizer import Step
from tfbert.text.json_vocabulary import JsonVocabulary
from tfbert.text.learning import count_words
from tfbert.text.steps.normalizers import EachCharacter, NormalForm
from tfbert.text.steps.pre_tokenizers import ByteLevel
from tfbert.text.steps.stream import Stream
from tfbert.text.tokenizer_files import added_token
from tfbert.text.vocabulary import CLS, MASK, SEP, SPECIAL_TOKENS

_TOO_LONG = 64  # Bytes of a token.
_ALPHABET = sorted(BYTE_TOKENS)


def learn_byte_pairs(texts: Iterable[str], size: int, cased: bool = True) -> Any:
    """Exactly `size` tokens, or fewer where the text has no more to give. It frames a text as BERT does."""
    if size < (least := len(SPECIAL_TOKENS) + len(_ALPHABET)):
        raise UserError(f"--size must be at least {least}, for every byte and the special tokens.")
    merges = [*itertools.islice(_merges(_count_words(texts, cased)), size - least)]
    if not merges and least < size:
        raise UserError("The text holds no word to learn from.")
    ids = dict(zip([*SPECIAL_TOKENS, *_ALPHABET, *map("".join, merges)], itertools.count()))
    if len(ids) < size:
        log.warning(f"The text gives only {len(ids):,} tokens, not {size:,}.")
    content = {
        "added_tokens": [added_token(token, True, id=ids[token], lstrip=token == MASK) for token in SPECIAL_TOKENS],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, *[{"type": "Lowercase"}] * (not cased)]},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "post_processor": {"type": "BertProcessing", "sep": [SEP, ids[SEP]], "cls": [CLS, ids[CLS]]},
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
    }
    return JsonVocabulary(content, {})


def _count_words(texts: Iterable[str], cased: bool) -> Mapping[str, int]:
    """A word has a character for each byte, whose code is the byte's place in the alphabet."""
    casing = [] if cased else [EachCharacter({"type": "Lowercase"})]
    steps: list[Step] = [NormalForm("NFC"), *casing, ByteLevel(False)]
    places = [*map(_ALPHABET.index, BYTE_TOKENS)]

    def split(batch: tf.Tensor) -> tf.Tensor:
        stream = Stream.decode(batch)
        for step in steps:
            stream = step(stream)
        words = stream.words()
        return tf.strings.unicode_encode(words.with_values(tf.gather(places, words.values)), "UTF-8")

    return count_words((text.replace("\n", " ") for text in texts), split)  # Pre-training joins lines with spaces.


def _merges(counts: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Again and again the most frequent pair of neighbours, and of equal ones that with the oldest tokens.

    A token is written as the character whose code is its number, so a pair is a string of two.
    """
    tokens, words, weights = [*_ALPHABET], [*counts], [*counts.values()]
    totals, holders = collections.defaultdict[str, int](int), collections.defaultdict[str, list[int]](list)
    for index, word in enumerate(words):
        for pair in map("".join, itertools.pairwise(word)):
            totals[pair] += weights[index]
            holders[pair].append(index)
    heapq.heapify(queue := [(-total, pair) for pair, total in totals.items()])
    while queue and len(tokens) <= sys.maxunicode:
        queued, pair = heapq.heappop(queue)
        first, second = (tokens[ord(half)] for half in pair)
        if not totals[pair] or len(first + second) >= _TOO_LONG:
            continue
        if -queued > totals[pair]:
            heapq.heappush(queue, (-totals[pair], pair))
            continue
        yield first, second
        merged, made = chr(len(tokens)), set()
        tokens.append(first + second)
        for index in holders.pop(pair):
            word, weight = words[index], weights[index]
            while (place := word.find(pair)) >= 0:
                before, after = word[:place], word[place + 2 :]
                left, right = before[-1:], after[:1]
                for old, new in ((left + pair[0], left + merged), (pair[1] + right, merged + right)):
                    if len(new) == 2:
                        totals[old] -= weight
                        totals[new] += weight
                        holders[new].append(index)
                        made.add(new)
                word = before + merged + after
            words[index] = word
        for new in made:
            heapq.heappush(queue, (-totals[new], new))
