"""Next-sentence prediction: its labels, drawn anew in every epoch, and whether a corpus can teach it.

About half of the pairs swap second segments with a pair from another document. Swapping, rather than drawing, shows
each token once an epoch. Swapping between equal lengths keeps an example in its bucket, and keeps a segment's length
and ending from giving the label away.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfbert import hashing
from tfbert.data.store import Arrays
from tfbert.readers.corpus import Passage

_FEWEST_PAIRS = 0.2  # As a share of the sequences.
_FEWEST_RANDOM = 0.1  # As a share of the pairs.
_ENOUGH_TO_JUDGE = 100  # Pairs. With fewer, as in a first try, few have a partner of their length.
_UNSEEN_END = re.compile(r"[.!?] +[a-z]")
_LONG_SENTENCE = 300  # Characters.


def partners(shard: Arrays, indices: np.ndarray, seed: int, epoch: int, number: int) -> np.ndarray:
    """For examples of shard `number`, the examples whose second segments they take: their own, or a partner's."""
    second = shard["second"]
    documents = shard["documents"]
    # The shard is sorted by the second segment's length, so each length is one run. A reflection pairs a run's members
    # off, differently in each epoch.
    length = second[indices]
    first = np.searchsorted(second, length)
    size = np.searchsorted(second, length, side="right") - first
    keys = (hashing.Purpose.PAIR, seed, epoch, number)
    others = first + (hashing.below(size, *keys, 0, length) - indices) % size
    # On average one member of a run is its own reflection. The others make up for it.
    heads = hashing.uniform(*keys, 1, np.minimum(indices, others)) * (size - 1) < 0.5 * size
    return np.where(heads & (length > 0) & (documents[indices] != documents[others]), others, indices)


def pairing_problem(totals: Mapping[str, Any], sequences: int, sample: Callable[[], Sequence[Passage]]) -> str | None:
    """Why a corpus cannot teach it, if so. `totals` are a store's or a shard's, and `sample` reads its start."""
    if totals["pairs"] < _FEWEST_PAIRS * sequences:
        return _why_single_sentences(sample())
    if totals["documents"] == 1:
        return "it is one document, so no pair can be random. Put a blank line between documents"
    if totals["pairs"] >= _ENOUGH_TO_JUDGE and totals["random_pairs"] < _FEWEST_RANDOM * totals["pairs"]:
        return "too few pairs can take a segment from another document. Give more documents, parted by blank lines"
    return None


def _why_single_sentences(sample: Sequence[Passage]) -> str:
    unsplit = sum(bool(_UNSEEN_END.search(text)) or len(text) > _LONG_SENTENCE for text, *_ in sample)
    if 2 * unsplit > len(sample):
        return (
            "no sentences can be told apart in text that is all lower-case, or has no stops. "
            "Put a line break after each sentence"
        )
    return (
        "most documents are a single sentence. A blank line or a record's end ends a document: "
        "put none between sentences that belong together"
    )
