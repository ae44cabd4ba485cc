"""Pre-training TFRecords: as the shards of a prepared store, without their padding, and as examples from those."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tfbert.config import PretrainSettings
from tfbert.data import Store
from tfbert.data.examples import Features
from tfbert.data.store import Shard
from tfbert.data.tfrecords import Records, read_records
from tfbert.streams import in_groups
from tfbert.tasks.pretraining.cutting import SHARD_TOKENS, token_dtype
from tfbert.tasks.pretraining.examples import MaskedExamples
from tfbert.text import Vocabulary

REVISION = 1  # Part of a store's fingerprint. Raise it when the same records would give other shards.
Arrays = dict[str, np.ndarray]


def to_shards(paths: Sequence[Path], vocabulary: Vocabulary, max_length: int) -> Iterator[Shard]:
    """Turns records into a store's shards.

    Example i has `lengths[i]` tokens from `starts[i]` on, and `mask_counts[i]` masks from `mask_starts[i]` on.
    """
    parts = (_strip(records, max_length, vocabulary) for path in paths for records in read_records(path, vocabulary))
    for group in in_groups(parts, SHARD_TOKENS, lambda part: len(part["tokens"])):
        arrays = {name: np.concatenate([part[name] for part in group]) for name in group[0]}
        lengths = arrays["lengths"]
        masks = arrays["mask_counts"]
        is_random = arrays["is_random"]
        token_counts = np.bincount(arrays["tokens"], minlength=len(vocabulary))
        token_counts[[*vocabulary.template.before, *vocabulary.template.after]] = 0
        totals = {
            "pairs": np.count_nonzero(is_random >= 0),
            "random_pairs": np.count_nonzero(is_random == 1),
            "clipped": np.count_nonzero(arrays.pop("clipped")),
            "token_counts": token_counts,
            # Histograms, because totals are summed over shards. They bound the masks of a sequence by its length.
            "mask_counts": np.bincount(masks, minlength=max_length + 1),
            "mask_percents": np.bincount(-(-100 * np.maximum(masks - 1, 0) // lengths), minlength=101),
        }
        yield Shard(arrays | {"starts": np.cumsum(lengths) - lengths, "mask_starts": np.cumsum(masks) - masks}, totals)


def _strip(records: Records, max_length: int, vocabulary: Vocabulary) -> Arrays:
    """Drops the padding, and from a record that is too long, the end of its longer segment first."""
    place = np.arange(records.tokens.shape[1])
    dtype = token_dtype(vocabulary)
    template = vocabulary.template
    length = records.lengths[:, None]
    first = records.first[:, None]
    room = template.room(max_length, pair=first < length)
    in_first = first - template.added()
    in_second = np.maximum(length - first - 1, 0)
    of_first = np.minimum(in_first, np.maximum(room - in_second, room // 2))
    kept = (place <= of_first) | ((place >= first - 1) & (place < first + room - of_first)) | (place == length - 1)
    kept &= place < length
    predicted = records.predicted & kept
    return {
        "tokens": records.tokens[kept].astype(dtype),
        "lengths": kept.sum(1, dtype=np.int32),
        "first": (of_first[:, 0] + template.added()).astype(np.int32),
        "is_random": records.is_random.astype(np.int32),
        "mask_counts": predicted.sum(1, dtype=np.int32),
        "mask_positions": (np.cumsum(kept, 1) - 1)[predicted].astype(np.int32),
        "mask_shown": records.shown[predicted].astype(dtype),
        "clipped": records.lengths > max_length,
    }


class RecordExamples(MaskedExamples):
    """The examples of Google's TFRecords. Their pairs are fixed, and their masks are kept or drawn anew."""

    def __init__(self, store: Store, vocabulary: Vocabulary, settings: PretrainSettings, seed: int | None) -> None:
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
    positions = positions * used
    inputs = tokens.copy()
    inputs[np.nonzero(used)[0], positions[used]] = shown[used]
    return {
        "input_ids": inputs,
        "masked_lm_positions": positions,
        "masked_lm_ids": np.take_along_axis(tokens, positions, 1) * used,
        "masked_lm_weights": used.astype(np.float32),
    }
