"""An index: passages with their words and their vectors, in one folder."""

import collections
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from more_itertools import sliced

from tfbert.errors import reading_errors
from tfbert.readers.records import with_title
from tfbert.retrieval.bm25 import Bm25, Bm25Writer
from tfbert.retrieval.vectors import Vectors

WORDS = "words"
VECTORS = "vectors"
DEPTH = 100  # The passages that each way of searching gives, unless there are no more.
_READ_AT_ONCE = 4096


class Passage(NamedTuple):
    """A document, or a part of a long one."""

    document: int  # Its number.
    id: str
    title: str
    start: int  # In the characters of the document's text.
    text: str

    @property
    def titled(self) -> str:
        return with_title(self.title, self.text)

    def add_to(self, writer: Bm25Writer) -> None:
        writer.add(self.titled, json.dumps(self).encode())


class Index:
    """Opens a folder with `WORDS`, and with `VECTORS` if it has a number of `probes`."""

    def __init__(self, folder: Path, probes: int | None) -> None:
        self._reading = lambda: reading_errors(f"the index in {folder}")
        with self._reading():
            self.words = Bm25(folder / WORDS)
            self.vectors = Vectors(folder / VECTORS, probes) if probes else None

    def passage(self, number: int) -> Passage:
        [passage] = self._passages([number])
        return passage

    def ids(self) -> set[str]:
        """The ids of all documents."""
        blocks = sliced(range(len(self.words)), _READ_AT_ONCE)
        return {passage.id for numbers in blocks for passage in self._passages(numbers)}

    def _passages(self, numbers: Sequence[int]) -> list[Passage]:
        with self._reading():
            return [Passage(*json.loads(kept)) for kept in self.words.kept(numbers)]


def fused(rankings: Sequence[Sequence[tuple[int, float]]]) -> list[tuple[int, float]]:
    """Several rankings as one, by the mean of their scores, each scaled to 0 to 1.

    Unlike a fusion of ranks, it keeps the lead of a passage that one of them finds far better than the rest.
    """
    scores = collections.defaultdict[int, float](float)
    for ranking in filter(None, rankings):
        least = ranking[-1][1] if len(ranking) >= DEPTH else min(ranking[-1][1], 0)
        for number, score in ranking:
            scores[number] += (score - least) / ((ranking[0][1] - least) or 1) / len(rankings)
    return sorted(scores.items(), key=lambda scored: (-scored[1], scored[0]))
