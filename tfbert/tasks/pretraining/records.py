"""From pre-training TFRecords to the shards of a prepared store, without their padding."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tfbert.data.store import Shard
from tfbert.data.tfrecords import Records, read_records
from tfbert.streams import in_groups
from tfbert.tasks.pretraining.cutting import SHARD_TOKENS, token_dtype
from tfbert.text import Vocabulary

REVISION = 1  # Part of a store's fingerprint. Raise it when the same records would give other shards.
Arrays = dict[str, np.ndarray]


def to_shards(paths: Sequence[Path], vocabulary: Vocabulary, max_length: int) -> Iterator[Shard]:
    """Example i has `lengths[i]` tokens from `starts[i]` on, and `mask_counts[i]` masks from `mask_starts[i]` on."""
    parts = (_strip(records, max_length, vocabulary) for path in paths for records in read_records(path, vocabulary))
    for group in in_groups(parts, SHARD_TOKENS, lambda part: len(part["tokens"])):
        arrays = {name: np.concatenate([part[name] for part in group]) for name in group[0]}
        lengths, masks, is_random = arrays["lengths"], arrays["mask_counts"], arrays["is_random"]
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
    place, dtype, template = np.arange(records.tokens.shape[1]), token_dtype(vocabulary), vocabulary.template
    length, first = records.lengths[:, None], records.first[:, None]
    room = template.room(max_length, pair=first < length)
    in_first, in_second = first - template.added(), np.maximum(length - first - 1, 0)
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
