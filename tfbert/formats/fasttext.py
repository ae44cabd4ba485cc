"""fastText's lines: each word that begins with `__label__` is a label, and the rest is the text."""

import re
from collections.abc import Iterator

from tfbert.formats.base import Chosen, Format, Source
from tfbert.readers.lines import Line
from tfbert.readers.records import Record

_LABEL = re.compile(r"(?<![^\s,])__label__([^\s,]+)(?:\s*,)?")


def _recognises(source: Source) -> bool:
    return not (source.given or source.is_json) and any(_LABEL.search(line.text) for line in source.start[:1])


def _read(source: Source) -> Iterator[Record]:
    def record(line: Line) -> Record:
        labels = _LABEL.findall(line.sound_text())
        if not labels:
            raise line.error("this line has no __label__.")
        return Record(line, {"text": _LABEL.sub("", line.text).strip(), "label": Chosen(labels)}, is_row=True)

    return source.reading.sift(record, (line for line in source.lines() if line.text.strip()))


FASTTEXT = Format("fasttext", ("classify",), _recognises, _read)
