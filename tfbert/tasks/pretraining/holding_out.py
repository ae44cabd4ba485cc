"""Parts a corpus for `--hold-out`, by documents."""

import itertools
from collections.abc import Iterable, Iterator

from tfbert.data.hold_out import HoldOut
from tfbert.readers.corpus import Passage
from tfbert.streams import in_groups

_DECIDING_CHARACTERS = 2**16  # A document may be too long to keep in memory.


def side_of(passages: Iterable[Passage], hold_out: HoldOut, is_held: bool) -> Iterator[Passage]:
    """The documents that are held out, or the others."""
    opened = 0

    def document_number(passage: Passage) -> int:
        nonlocal opened
        return (opened := opened + passage.opens_document)

    for _, document in itertools.groupby(passages, document_number):
        parts = in_groups(document, _DECIDING_CHARACTERS, lambda passage: len(passage.text))
        start = next(parts)
        if hold_out.draws(" ".join(passage.text for passage in start)) == is_held:
            yield from itertools.chain(start, itertools.chain.from_iterable(parts))
