"""Pre-training examples: sequences from the store, paired and masked as they are loaded.

An example's mask is a function of the seed, the epoch and the example's id. Held-out text has no seed, and its masks
follow from its tokens alone, so that they stay the same among any other text.
"""

import copy
import re
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tfbert import hashing
from tfbert.config import PretrainSettings
from tfbert.data import Store
from tfbert.data.examples import Features, StoredExamples
from tfbert.readers.reading import SKIPPED
from tfbert.tasks.pretraining.corpus import DUPLICATES, LEFT_OUT
from tfbert.tasks.pretraining.cutting import CHINESE_CHARACTER
from tfbert.tasks.pretraining.next_sentence import partners
from tfbert.text import Vocabulary

_HIDDEN = 0.8  # The share of the tokens to predict that is shown as [MASK].
_NOT_KEPT = 0.9  # The share that is shown as that, or as a random token.


class Masker:
    def __init__(self, vocabulary: Vocabulary, settings: PretrainSettings, seed: int | None) -> None:
        self._vocabulary = vocabulary
        self._settings = settings
        self._seed = seed
        self._ordinary = np.ones(len(vocabulary), bool)
        self._ordinary[list(vocabulary.special_ids)] = False
        self._ordinary_ids = np.flatnonzero(self._ordinary)
        self._share = settings.mask_prob

    def decayed(self, progress: float) -> Self:
        """The masker for an update that is so far through the decay, from 0 to 1. It has as many slots."""
        first = self._settings.mask_prob
        last = self._settings.final_mask_prob or self._settings.mask_prob
        masker = copy.copy(self)
        masker._share = first + (last - first) * progress
        return masker

    def __call__(self, tokens: np.ndarray, example_ids: np.ndarray, epoch: int, joined: ArrayLike = False) -> Features:
        """Masks padded sequences [rows, length]. The `masked_lm_*` features have as many slots as `length` can need.

        `joined` marks tokens that go on with a word, although the vocabulary does not say so.
        """
        rows, length = tokens.shape
        maskable = self._ordinary[tokens]
        if self._seed is None:
            example_ids = np.sum(hashing.bits(tokens, np.arange(length)), 1, where=maskable)
        keys = (hashing.Purpose.MASK, self._seed or 0, epoch, example_ids[:, None])
        budget = self._budget(maskable.sum(1), self._share)
        priority = hashing.bits(*keys, 0, np.arange(length))

        chosen = np.zeros_like(maskable)
        if self._settings.whole_word_mask:
            continues = np.logical_or(self._vocabulary.continues_word[tokens], joined) & np.roll(maskable, 1, axis=1)
            chosen = _choose_words(maskable, continues, priority, budget)
        # Single pieces: always, or where no word is short enough.
        none = ~chosen.any(1)
        chosen[none] = _choose_words(maskable[none], np.zeros_like(maskable[none]), priority[none], budget[none])

        slots = self._budget(self._vocabulary.template.room(length), self._settings.mask_prob)
        positions = np.argsort(~chosen, axis=1, kind="stable")[:, :slots]
        used = np.take_along_axis(chosen, positions, 1)
        labels = np.take_along_axis(tokens, positions, 1)
        action = hashing.uniform(*keys, 1, positions)
        random = self._ordinary_ids[hashing.below(len(self._ordinary_ids), *keys, 2, positions)]
        shown = np.select(
            [~used, action < _HIDDEN, action < _NOT_KEPT], [labels, self._vocabulary.mask_id, random], labels
        )
        inputs = tokens.copy()
        inputs[np.arange(rows)[:, None], positions] = shown
        return {
            "input_ids": inputs,
            "masked_lm_positions": (positions * used).astype(np.int32),
            "masked_lm_ids": labels * used,
            "masked_lm_weights": used.astype(np.float32),
        }

    def _budget(self, maskable: ArrayLike, share: float) -> np.ndarray:
        """How many of so many tokens are predicted: at least one."""
        wanted = np.floor(np.multiply(maskable, share) + 0.5).astype(np.int64)
        return np.clip(wanted, 1, self._settings.max_predictions)


def blind_loss(counts: np.ndarray) -> float:
    """The masked-LM loss of a model that knows how often each token occurs, and sees only the one shown in its place.

    It is below the loss of guessing by word frequency alone, as a token is sometimes shown as itself.
    """
    seen = counts / counts.sum()
    guessed = (counts + 1) / (counts + 1).sum()
    kept = 1 - _NOT_KEPT
    swapped = (_NOT_KEPT - _HIDDEN) / len(counts)  # For each token of the vocabulary.
    shown = kept * guessed + swapped  # How often each token is shown, where one is.
    as_itself = (kept + swapped) * np.log((kept + swapped) / shown)
    as_another = swapped * (np.log(swapped / shown).sum() - np.log(swapped / shown))
    return float(-seen @ (np.log(guessed) + as_itself + as_another))


def _choose_words(maskable: np.ndarray, continues: np.ndarray, priority: np.ndarray, budget: np.ndarray) -> np.ndarray:
    """Goes through each row's words in order of priority, and takes those that still fit in its budget."""
    rows, length = maskable.shape
    row = np.arange(rows)[:, None]
    word_start = np.maximum.accumulate(np.where(continues, 0, np.arange(length)), axis=1)
    sizes = np.bincount((row * length + word_start)[maskable], minlength=rows * length).reshape(rows, length)

    order = np.argsort(priority, axis=1)
    waiting = sizes[row, order]
    left = budget[:, None]
    taken = np.zeros_like(maskable)
    while (waiting := waiting * (waiting <= left)).any():  # Each round takes words up to the first that does not fit.
        fits = (waiting > 0) & (np.cumsum(waiting, axis=1) <= left)
        taken[row, order] |= fits
        left = left - (waiting * fits).sum(1, keepdims=True)
        waiting = waiting * ~fits
    return taken[row, word_start] & maskable


class MaskedExamples(StoredExamples):
    """What examples from text and from TFRecords share."""

    slot_weights = "masked_lm_weights"

    def __init__(self, store: Store, vocabulary: Vocabulary, settings: PretrainSettings, seed: int | None) -> None:
        super().__init__(store)
        self.sampled = store.sampled
        self._vocabulary = vocabulary
        self._nsp = settings.nsp
        self._seed = seed or 0
        self._mask = Masker(vocabulary, settings, seed)

    @property
    def excludes_held_out(self) -> bool:
        return LEFT_OUT in self.store.totals

    def shuffled(self, positions: np.ndarray, seed: int, epoch: int) -> np.ndarray:
        return self.store.shuffled(positions, seed, epoch)

    def decayed(self, progress: float) -> Self:
        examples = copy.copy(self)
        examples._mask = self._mask.decayed(progress)
        return examples

    def unknown_share(self) -> float:
        counts = self.store.totals["token_counts"]
        return counts[self._vocabulary.unk_id] / max(sum(counts), 1)

    def whole_word_problem(self) -> str | None:
        """Why whole-word masking would be no different from masking single tokens, if that is so."""
        counts = np.array(self.store.totals["token_counts"])
        vocabulary = self._vocabulary
        if self.store.totals.get("joined"):
            return None
        chinese = [bool(re.fullmatch(CHINESE_CHARACTER, token)) for token in vocabulary.tokens]
        if 2 * counts[chinese].sum() > counts.sum() - counts[vocabulary.unk_id]:
            return "each Chinese character is a word of its own. Give text that has spaces between its words"
        return None if counts[vocabulary.continues_word].any() else "no word has several pieces"


class PretrainingExamples(MaskedExamples):
    def load(self, ids: np.ndarray, length: int, epoch: int) -> Features:
        template = self._vocabulary.template
        place = np.arange(length)
        tokens, joined = np.zeros((2, len(ids), length), np.int32)
        first, second, swapped = np.zeros((3, len(ids), 1), np.int32)
        for number, rows, own in self.store.by_shard(ids):
            shard = self.store.shard(number)
            other = partners(shard, own, self._seed, epoch, number)
            first[rows, 0] = shard["first"][own]
            second[rows, 0] = shard["second"][own]
            swapped[rows, 0] = other != own
            second_start = template.second_start(first[rows])
            from_first = shard["starts"][own, None] + place - template.first_start
            from_second = (shard["starts"][other] + shard["first"][other])[:, None] + place - second_start
            places = np.where(place < second_start, from_first, from_second)
            tokens[rows] = shard["tokens"].take(places, mode="clip")
            joined[rows] = shard["joined"].take(places, mode="clip") if "joined" in shard else 0

        framed = template.frame(tokens, place, first, np.where(second > 0, second, -1))
        features = {name: values.astype(np.int32) for name, values in framed.items()}
        features |= self._mask(features["input_ids"], ids, epoch, joined)
        if self._nsp:  # The label is 1 for a random second segment.
            features["next_sentence_labels"] = swapped[:, 0]
            features["next_sentence_weights"] = (second[:, 0] > 0).astype(np.float32)
        return features

    def describe(self) -> str:
        totals = self.store.totals
        text = f"{totals['documents']:,} documents, {len(self.store):,} sequences"
        lost = [f"{totals[name]:,} {name}" for name in (SKIPPED, DUPLICATES, LEFT_OUT) if totals.get(name)]
        text = ", ".join([*lost, text])
        if not self._nsp:
            return text
        random = totals["random_pairs"] / max(totals["pairs"], 1)
        return f"{text}, {totals['pairs']:,} of them pairs (about {1 - random:.0%} true, {random:.0%} random)"
