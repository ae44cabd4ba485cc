"""Pre-training examples of random tokens, for trying a machine without any data."""

from collections.abc import Iterator

import numpy as np

from tfbert import hashing
from tfbert.config import PretrainSettings
from tfbert.data.store import Shard
from tfbert.tasks.pretraining.cutting import SHARD_TOKENS, Run, cut_shard
from tfbert.text import Vocabulary


def random_shards(count: int, vocabulary: Vocabulary, max_length: int, settings: PretrainSettings) -> Iterator[Shard]:
    """As for a corpus of `count` documents, each of two sentences that fill a sequence."""
    room = vocabulary.template.room(max_length, pair=settings.nsp)
    ordinary = np.setdiff1d(np.arange(len(vocabulary)), vocabulary.special_ids).astype(np.int32)
    for number, first in enumerate(starts := range(0, count, SHARD_TOKENS // room)):
        documents = min(starts.step, count - first)
        tokens = ordinary[hashing.below(len(ordinary), hashing.Purpose.CUT, number, np.arange(documents * room))]
        run = Run(tokens, np.tile([room // 2, room - room // 2], documents), np.tile([True, False], documents))
        yield cut_shard(number, run, vocabulary, max_length, settings)
