"""Pre-training examples: sequences from the store, paired and masked as they are loaded."""

import numpy as np

from tfbert.config import PretrainSettings
from tfbert.data import Store
from tfbert.data.examples import Features, StoredExamples
from tfbert.readers.reading import SKIPPED
from tfbert.tasks.pretraining.masking import Masker
from tfbert.tasks.pretraining.pairing import partners
from tfbert.text.protocols import AnyVocabulary

_FEWEST_PAIRS = 0.2  # As a share of the sequences.
_FEWEST_RANDOM = 0.1  # As a share of the pairs.
_ENOUGH_TO_JUDGE = 100  # Pairs. With fewer, as in a first try, few have a partner of their length.


class MaskedExamples(StoredExamples):
    """What examples from text and from TFRecords share."""

    slot_weights = "masked_lm_weights"

    def __init__(self, store: Store, vocabulary: AnyVocabulary, settings: PretrainSettings, seed: int) -> None:
        super().__init__(store)
        self._vocabulary, self._nsp, self._seed = vocabulary, settings.nsp, seed
        self._mask = Masker(vocabulary, settings, seed)

    def unknown_share(self) -> float:
        counts = self.store.totals["token_counts"]
        return counts[self._vocabulary.unk_id] / max(sum(counts), 1)


class PretrainingExamples(MaskedExamples):
    def load(self, ids: np.ndarray, length: int, epoch: int) -> Features:
        template, place = self._vocabulary.template, np.arange(length)
        tokens = np.zeros((len(ids), length), np.int32)
        first, second, swapped = np.zeros((3, len(ids), 1), np.int32)
        for number, rows, own in self.store.by_shard(ids):
            shard = self.store.shard(number)
            other = partners(shard, own, self._seed, epoch, number)
            first[rows, 0], second[rows, 0], swapped[rows, 0] = shard["first"][own], shard["second"][own], other != own
            second_start = template.second_start(first[rows])
            from_first = shard["starts"][own, None] + place - template.first_start
            from_second = (shard["starts"][other] + shard["first"][other])[:, None] + place - second_start
            tokens[rows] = shard["tokens"].take(np.where(place < second_start, from_first, from_second), mode="clip")

        framed = template.frame(tokens, place, first, np.where(second > 0, second, -1))
        features = {name: values.astype(np.int32) for name, values in framed.items()}
        features |= self._mask(features["input_ids"], ids, epoch)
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

    def next_sentence_problem(self) -> str | None:
        """Why next-sentence prediction could learn nothing from this corpus, if that is so."""
        totals = self.store.totals
        if not self._nsp:
            return None
        if totals["pairs"] < _FEWEST_PAIRS * len(self.store):
            return "most documents are a single sentence. A blank line ends a document: put none between sentences"
        if totals["documents"] == 1:
            return "it is one document, so no pair can be random. Put a blank line between documents"
        if totals["pairs"] >= _ENOUGH_TO_JUDGE and totals["random_pairs"] < _FEWEST_RANDOM * totals["pairs"]:
            return "too few pairs can take a segment from another document. Give more documents, parted by blank lines"
        return None
