"""Pre-training examples that came as TFRecords: their pairs are fixed, and their masks are kept or drawn anew."""

import numpy as np

from tfbert.config import PretrainSettings
from tfbert.data import Store
from tfbert.data.examples import Features
from tfbert.tasks.pretraining.examples import MaskedExamples
from tfbert.text import Vocabulary


class RecordExamples(MaskedExamples):
    def __init__(self, store: Store, vocabulary: Vocabulary, settings: PretrainSettings, seed: int) -> None:
        super().__init__(store, vocabulary, settings, seed)
        self._redraw = settings.redraw_masks
        self._most_masks, self._most_percent = (
            int(np.flatnonzero(store.totals[name])[-1]) for name in ("mask_counts", "mask_percents")
        )

    def load(self, ids: np.ndarray, length: int, epoch: int) -> Features:
        place = np.arange(length)
        slot = np.arange(max(min(self._most_masks, 1 + self._most_percent * length // 100), 1))
        tokens = np.zeros((len(ids), length), np.int32)
        positions, shown = np.zeros((2, len(ids), len(slot)), np.int32)
        lengths, first, is_random, masks = columns = np.zeros((4, len(ids), 1), np.int32)
        for number, rows, own in self.store.by_shard(ids):
            shard = self.store.shard(number)
            columns[:, rows, 0] = [shard[name][own] for name in ("lengths", "first", "is_random", "mask_counts")]
            tokens[rows] = shard["tokens"].take(shard["starts"][own, None] + place, mode="clip")
            if len(shard["mask_positions"]):
                positions[rows] = shard["mask_positions"].take(shard["mask_starts"][own, None] + slot, mode="clip")
                shown[rows] = shard["mask_shown"].take(shard["mask_starts"][own, None] + slot, mode="clip")
        real = place < lengths
        tokens[~real] = self._vocabulary.pad_id

        features = (
            self._mask(tokens, ids, epoch) if self._redraw else _as_recorded(tokens, positions, shown, slot < masks)
        )
        features["attention_mask"] = real.astype(np.int32)
        features["token_type_ids"] = (real & (place >= first)).astype(np.int32)
        if self._nsp:
            features["next_sentence_labels"] = np.maximum(is_random[:, 0], 0)
            features["next_sentence_weights"] = (is_random[:, 0] >= 0).astype(np.float32)
        return features

    def describe(self) -> str:
        totals = self.store.totals
        text = f"{len(self.store):,} records, with masks {'drawn anew' if self._redraw else 'as recorded'}"
        return f"{text}; {totals['random_pairs'] / max(totals['pairs'], 1):.0%} random pairs" if self._nsp else text


def _as_recorded(tokens: np.ndarray, positions: np.ndarray, shown: np.ndarray, used: np.ndarray) -> Features:
    positions, inputs = positions * used, tokens.copy()
    inputs[np.nonzero(used)[0], positions[used]] = shown[used]
    return {
        "input_ids": inputs,
        "masked_lm_positions": positions,
        "masked_lm_ids": np.take_along_axis(tokens, positions, 1) * used,
        "masked_lm_weights": used.astype(np.float32),
    }
