"""A column of scores, in which a spreadsheet's row of totals must not pass for one."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from tfbert.formats.base import Source
from tfbert.readers.cells import Numbers
from tfbert.readers.lines import Line
from tfbert.readers.skimming import Block, Count

Item = TypeVar("Item")
TOTAL = re.compile(r"((grand )?total|sum):?|", re.IGNORECASE)  # Or no text at all.
_TOTAL_AMONG_CELLS = re.compile(rf"\0\s*+(?i:{TOTAL.pattern})\s*+\0")
_USUAL_SCORES = 100  # So many of the first show how large a score usually is.
_FAR_BEYOND = 5  # Times the largest of those.
_ROUNDING = 0.05  # Cells are saved as they are shown, so their sum may miss the total by this share.


class Scores:
    """Reads one file's scores in order. `all_labels` reads its cells again, as `Numbers` may need."""

    def __init__(self, source: Source, all_labels: Callable[[], Iterable[str]]) -> None:
        self._source = source
        self._number = Numbers(source.settings.decimal_comma, all_labels)
        self._reads_names = source.task == "classify" or source.reading.rules.doubts_any_total
        self._count = 0
        self._sum = 0.0
        self._last = 0.0
        self._usual = 0.0  # The largest size among the first scores, apart from the last one.
        if source.skimmer:
            source.skimmer.count = functools.partial(self._count_plain, source.skimmer.count)

    def read(self, line: Line, label: str, texts: Iterable[str]) -> float:
        """A row's score. The row is a bad record if one of its `texts` calls it the total, and it is."""
        score = self._number(line, label)
        is_sum = self._count > 1 and self._sum and math.isclose(score, self._sum, rel_tol=1e-4)
        if is_sum and self._reads_names and any(TOTAL.fullmatch(text.strip()) for text in texts):
            raise line.error("this row holds the total of the scores above it. Take it out.")
        self._add([score])
        return score

    def plain(self, block: Block, column: str, texts: Iterable[str]) -> list[float | None]:
        """For a skimmer, each row's score, or None where it must be `read`. `texts` are the columns of those."""
        scores = self._number.plain(block[column])
        for cells in map(block.__getitem__, texts):
            if _TOTAL_AMONG_CELLS.search("\0".join(["", *filter(None, cells), ""])):
                rows = zip(cells, scores, strict=True)
                scores = [None if TOTAL.fullmatch(str(cell).strip()) else score for cell, score in rows]
        return scores

    def without_a_total(self, items: Iterable[Item]) -> Iterator[Item]:
        """Passes on the file's items, and stops if its last score is a total, whatever its row calls it."""
        yield from items
        reading = self._source.reading
        is_sum = math.isclose(self._last, self._sum - self._last, rel_tol=_ROUNDING)
        if is_sum and abs(self._last) > _FAR_BEYOND * self._usual > 0 and reading.rules.doubts_any_total:
            reading.doubt(
                f"The last score of {self._source.path}, {self._last:g}, is about the sum of those above it. "
                "Take out a row of totals."
            )

    def _count_plain(self, count: Count, texts: list[list[str]], scores: list[float]) -> None:
        self._add(scores)
        count(texts, scores)

    def _add(self, scores: Sequence[float]) -> None:
        if self._count < _USUAL_SCORES:
            earlier = [self._last, *scores[:-1]][: _USUAL_SCORES - self._count]
            self._usual = max(self._usual, *map(abs, earlier))
        self._count += len(scores)
        self._sum += sum(scores)
        self._last = scores[-1]
