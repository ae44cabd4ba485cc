"""Pre-training examples: sequences from the store, paired and masked as they are loaded."""

import copy
import re
from typing import Self

import numpy as np

from tfbert.config import PretrainSettings
from tfbert.data import Store
from tfbert.data.examples import Features, StoredExamples
from tfbert.readers.reading import SKIPPED
from tfbert.tasks.pretraining.cutting import CHINESE_CHARACTER
from tfbert.tasks.pretraining.masking import Masker, blind_loss
from tfbert.tasks.pretraining.next_sentence import partners
from tfbert.text import Vocabulary


class MaskedExamples(StoredExamples):
    """What examples from text and from TFRecords share."""

    slot_weights = "masked_lm_weights"

    def __init__(self, store: Store, vocabulary: Vocabulary, settings: PretrainSettings, seed: int) -> None:
        super().__init__(store)
        self._vocabulary = vocabulary
        self._nsp = settings.nsp
        self._seed = seed
        self._mask = Masker(vocabulary, settings, seed)

    def decayed(self, progress: float) -> Self:
        examples = copy.copy(self)
        examples._mask = self._mask.decayed(progress)
        return examples

    def blind_loss(self) -> float:
        return blind_loss(np.array(self.store.totals["token_counts"]))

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
        text = f"{totals[SKIPPED]:,} {SKIPPED}, {text}" if totals.get(SKIPPED) else text
        if not self._nsp:
            return text
        random = totals["random_pairs"] / max(totals["pairs"], 1)
        return f"{text}, {totals['pairs']:,} of them pairs (about {1 - random:.0%} true, {random:.0%} random)"
