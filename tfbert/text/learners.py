"""Learns a vocabulary from text, WordPiece or byte-level BPE, or adds a domain's words to one."""

import collections
import heapq
import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf
from tensorflow_text.tools.wordpiece_vocab import wordpiece_tokenizer_learner_lib as learner

from tfbert import limits
from tfbert.console import log
from tfbert.errors import UserError
from tfbert.readers.lines import read_text
from tfbert.streams import in_groups
from tfbert.text.characters import BYTE_TOKENS
from tfbert.text.steps.flat import Step, Stream
from tfbert.text.steps.normalizers import normalizer
from tfbert.text.steps.pre_tokenizers import pre_tokenizer
from tfbert.text.tokenizer import Tokenizer, as_tensor, steps_to_words, traced_for_texts
from tfbert.text.tokenizer_files import added_token
from tfbert.text.tokenizer_json import CONTINUATION, numbered
from tfbert.text.vocabulary import CLS, MASK, SEP, SPECIAL_TOKENS, Normalization, Vocabulary

_MAX_WORD_LENGTH = 50  # Characters of a word that WordPiece learns from.
_MAX_DISTINCT_WORDS = 2_000_000  # Bounds memory: beyond it, the rarer half is forgotten.
_TOO_LONG = 64  # Bytes of a BPE token.
_ALPHABET = sorted(BYTE_TOKENS)
# A letter or digit of a script that puts spaces around its words: not Thai, Lao, Burmese, Khmer or an East Asian one.
_SPACED = re.compile(r"(?![\u0e00-\u0eff\u1000-\u11ff\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\U00020000-\U0003ffff])\w")


def learn_vocabulary(texts: Iterable[str], size: int, cased: bool = False) -> Vocabulary:
    """A WordPiece vocabulary of exactly `size` tokens, or fewer where the text has no more to give."""
    normalization = Normalization.for_casing(cased)
    counts = _count_words(texts, steps_to_words(Vocabulary(SPECIAL_TOKENS, normalization).json))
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
    parameters = learner.Params(**dict.fromkeys(learner.Params._fields))._replace(
        num_iterations=4,
        max_token_length=_MAX_WORD_LENGTH,
        reserved_tokens=SPECIAL_TOKENS,
        include_joiner_token=True,
        joiner=CONTINUATION,
    )
    low = 1
    high = sum(count for _, count in words)
    threshold = words[min(size // 2, len(words) - 1)][1]
    best = None
    while low <= high:
        tokens = learner.learn_with_thresh(words, threshold, parameters)
        if len(tokens) >= size:
            best = tokens
            low = threshold + 1
            if len(tokens) <= 1.08 * size:
                break
        else:
            high = threshold - 1
        threshold = max(low, min(math.floor(threshold * (len(tokens) / (1.03 * size)) ** 1.4), high))
    return best or tokens


def learn_byte_pairs(texts: Iterable[str], size: int, cased: bool = True) -> Vocabulary:
    """A byte-level BPE vocabulary of `size` tokens, or fewer where the text has no more. It frames as BERT does."""
    least = len(SPECIAL_TOKENS) + len(_ALPHABET)
    if size < least:
        raise UserError(f"--size must be at least {least}, for every byte and the special tokens.")
    normalizers = [{"type": "NFC"}] if cased else [{"type": "NFC"}, {"type": "Lowercase"}]
    splitter = {"type": "ByteLevel", "add_prefix_space": False}
    steps = [*(normalizer(**settings) for settings in normalizers), pre_tokenizer(splitter)]
    counts = _count_words((text.replace("\n", " ") for text in texts), steps)  # Pre-training joins lines with spaces.
    merges = list(itertools.islice(_merges(counts), size - least))
    if not merges and least < size:
        raise UserError("The text holds no word to learn from.")
    tokens = [*SPECIAL_TOKENS, *_ALPHABET, *(first + second for first, second in merges)]
    ids = {token: index for index, token in enumerate(tokens)}
    if len(ids) < size:
        log.warning(f"The text gives only {len(ids):,} tokens, not {size:,}.")
    content = {
        "added_tokens": [added_token(token, True, id=ids[token], lstrip=token == MASK) for token in SPECIAL_TOKENS],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": splitter,
        "post_processor": {"type": "BertProcessing", "sep": [SEP, ids[SEP]], "cls": [CLS, ids[CLS]]},
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
    }
    return Vocabulary.from_json(content, {})


def _merges(counts: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Again and again the most frequent pair of neighbours, and of equal ones that with the oldest tokens.

    `counts` are of words with a character for each byte. Here a token is written as the character whose code is the
    token's number, so a pair is a string of two.
    """
    tokens = list(_ALPHABET)
    numbers = [tokens.index(token) for token in BYTE_TOKENS]
    words = [word.translate(numbers) for word in counts]
    weights = list(counts.values())
    totals: dict[str, int] = collections.defaultdict(int)  # How often each pair occurs.
    holders: dict[str, list[int]] = collections.defaultdict(list)  # The words in which it does, or once did.
    for index, word in enumerate(words):
        for pair in map("".join, itertools.pairwise(word)):
            totals[pair] += weights[index]
            holders[pair].append(index)

    def merge_in_word(index: int, pair: str, merged: str) -> Iterator[str]:
        """Merges the pair wherever the word has it, and gives the new pairs that this makes."""
        while pair in words[index]:
            before, _, after = words[index].partition(pair)
            words[index] = before + merged + after
            for old, new in ((before[-1:] + pair[0], before[-1:] + merged), (pair[1] + after[:1], merged + after[:1])):
                if len(new) == 2:
                    totals[old] -= weights[index]
                    totals[new] += weights[index]
                    holders[new].append(index)
                    yield new

    queue = [(-total, pair) for pair, total in totals.items()]
    heapq.heapify(queue)
    while queue and len(tokens) <= sys.maxunicode:
        queued, pair = heapq.heappop(queue)
        first, second = (tokens[ord(half)] for half in pair)
        if not totals[pair] or len(first + second) >= _TOO_LONG:
            continue
        if -queued > totals[pair]:  # It has become rarer since it was queued.
            heapq.heappush(queue, (-totals[pair], pair))
            continue
        yield first, second
        merged = chr(len(tokens))
        tokens.append(first + second)
        for new in {new for index in holders.pop(pair) for new in merge_in_word(index, pair, merged)}:
            heapq.heappush(queue, (-totals[new], new))


def _count_words(texts: Iterable[str], steps: Sequence[Step]) -> collections.Counter[str]:
    """How often each word occurs, of those that the steps split the texts into."""

    @traced_for_texts
    def count(batch: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        stream = Stream.decode(batch)
        for step in steps:
            stream = step(stream)
        words, _ = stream.words()
        distinct, _, counts = tf.unique_with_counts(tf.strings.unicode_encode(words, "UTF-8"))
        return distinct, counts

    totals: collections.Counter[str] = collections.Counter()
    for batch in in_groups(texts, 2**18, lambda text: len(text) + 1):
        distinct, counts = count(as_tensor(batch))
        totals.update(dict(zip(map(bytes.decode, distinct.numpy()), counts.numpy().tolist(), strict=True)))
        if len(totals) > _MAX_DISTINCT_WORDS:
            totals = collections.Counter(dict(totals.most_common(_MAX_DISTINCT_WORDS // 2)))
    return totals


class Extended(NamedTuple):
    vocabulary: Vocabulary
    pieces: Mapping[int, list[int]]  # For each new id, the old ones that spelt its token.


def read_new_tokens(path: Path) -> tuple[str, ...]:
    """The distinct tokens of a file that has one a line."""
    lines = [line.strip() for line in read_text(path, limits.ADDED_TOKEN_CHARACTERS).split("\n")]
    return tuple(dict.fromkeys(line for line in lines if line))


def add_tokens(old: Vocabulary, tokens: Sequence[str]) -> Extended:
    """Gives an id of its own to each token that the vocabulary spells in several pieces, or cannot spell.

    A new word is not found inside a longer one. Under byte-level BPE it takes in the space before it, as others do.
    """
    spelt = Tokenizer(old).ids(f" {token}" if old.keeps_spaces else token for token in tokens)
    new: dict[str, tuple[str, list[int]]] = {}  # Tokens and their pieces, by their normal forms.
    taken = []
    for token, pieces, form in zip(tokens, spelt, old.json.normalize(tokens), strict=True):
        if token in old.ids and len(pieces) > 1:
            taken.append(token)
        elif token not in old.ids and (len(pieces) > 1 or pieces == [old.unk_id]):
            new.setdefault(form, (token, pieces))
    if len(new) < len(tokens):
        log.info(f"{len(tokens) - len(new):,} of the {len(tokens):,} tokens to add are in the vocabulary already.")
    if taken:
        listed = ", ".join(map(repr, taken[:5]))
        log.warning(f"{listed} cannot be added: each is a token already, for a part of a word.")
    if not new:
        return Extended(old, {})
    entries = list(old.json.content["added_tokens"])
    for token, _ in new.values():
        is_word = bool(_SPACED.match(token[0]) and _SPACED.match(token[-1]))
        entries.append(added_token(token, single_word=is_word, lstrip=old.keeps_spaces))
    vocabulary = Vocabulary.from_json(old.json.content | {"added_tokens": numbered(entries, old.ids)}, old.settings)
    return Extended(vocabulary, {index: pieces for index, (_, pieces) in enumerate(new.values(), len(old))})
