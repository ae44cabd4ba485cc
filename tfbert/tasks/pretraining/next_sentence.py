"""Whether next-sentence prediction can learn anything from a corpus, and what would help."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tfbert.readers.corpus import Passage

_FEWEST_PAIRS = 0.2  # As a share of the sequences.
_FEWEST_RANDOM = 0.1  # As a share of the pairs.
_ENOUGH_TO_JUDGE = 100  # Pairs. With fewer, as in a first try, few have a partner of their length.
_UNSEEN_END = re.compile(r"[.!?] +[a-z]")
_LONG_SENTENCE = 300  # Characters.


def pairing_problem(totals: Mapping[str, Any], sequences: int, sample: Sequence[Passage]) -> str | None:
    """`totals` are a store's or a shard's, and `sample` is the start of the corpus."""
    if totals["pairs"] < _FEWEST_PAIRS * sequences:
        return _why_single_sentences(sample)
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
