"""brat's standoff files: beside each text `NAME.txt` lies `NAME.ann`, with an annotation on each line.

A line whose id begins with T is a span: its label, its offsets in characters, and the text that it quotes. One in
several fragments counts as a span for each. The other lines link or describe spans, and mark no text.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfbert.errors import UserError
from tfbert.formats.base import Format, Source
from tfbert.readers.lines import Line, read_lines
from tfbert.readers.records import Record
from tfbert.storage.paths import name_files

_SPAN = re.compile(r"T\S*\t(\S+) (\d+ \d+(?:;\d+ \d+)*)(?:\t(.*))?")
_NO_SPAN = re.compile(r"[REAMN#*]\S*\t|\s*$")  # Relations, events, attributes, normalisations, notes, equivalences.


def _recognises(source: Source) -> bool:
    has_annotations = source.path.suffix == ".txt" and source.path.with_suffix(".ann").is_file()
    return has_annotations or any(path.suffix == ".ann" for path in source.paths)


def _read(source: Source) -> Iterator[Record]:
    annotations = [path for path in source.paths if path.suffix == ".ann"]
    texts = {path.with_suffix(".txt") for path in annotations}
    if not texts or not texts.issubset(source.paths):
        raise UserError(
            f"brat needs each .ann file with its .txt file. Give their folder, such as {source.path.parent}."
        )
    others = [path for path in source.paths if path not in texts and path.suffix not in (".ann", ".conf")]
    if others:
        source.reading.warn("loose", f"Left out, as brat has no .ann file for it: {name_files(others)}.")
        source.reading.left_out["not annotated"] += len(others)
    yield from source.reading.sift(lambda numbered: _document(*numbered, source), enumerate(annotations, 1))


def _document(number: int, path: Path, source: Source) -> Record:
    lines = read_lines(path.with_suffix(".txt"), source.reading)
    text = "".join(line.sound_text() + line.ending for line in lines)
    marks = (line for line in read_lines(path, source.reading) if not _NO_SPAN.match(line.text))
    spans = [span for line in marks for span in _spans(line)]
    return Record(Line(str(path), number, "", "document"), {"text": text, "spans": spans})


def _spans(line: Line) -> list[dict[str, Any]]:
    found = _SPAN.fullmatch(line.sound_text())
    if not found:
        raise line.error("not one of brat's lines, such as T1, a tab, LOC 0 4, a tab and the span's text.")
    label, offsets, quoted = found.groups()
    fragments = [fragment.split() for fragment in offsets.split(";")]
    quoted = None if fragments[1:] else quoted
    return [{"start": start, "end": end, "label": label, "text": quoted} for start, end in fragments]


BRAT = Format("brat", ("tag",), _recognises, _read, takes_all_files=True)
