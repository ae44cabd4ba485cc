"""Texts that are not in a plain table: a text on each line, fastText's lines, class folders, Prodigy's answers."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from tfbert import limits
from tfbert.errors import UserError
from tfbert.readers.json_files import is_json
from tfbert.readers.lines import Line, first_piece, read_lines, read_pieces, suffix, whole_text
from tfbert.readers.reading import Reading
from tfbert.readers.records import SAMPLE_RECORDS, Record
from tfbert.storage.paths import name_files

_FASTTEXT_LABEL = re.compile(r"(?<![^\s,])__label__([^\s,]+)(?:\s*,)?")
_UNLABELLED = re.compile("unsup(ervised)?|unlabell?ed", re.IGNORECASE)  # IMDB has such a folder.


def is_fasttext(path: Path, first: Line) -> bool:
    return bool(_FASTTEXT_LABEL.search(first.text)) and not is_json(path, first)


def fasttext_records(lines: Iterable[Line], reading: Reading) -> Iterator[Record]:
    def record(line: Line) -> Record:
        if not (labels := _FASTTEXT_LABEL.findall(line.sound_text())):
            raise line.error("this line has no __label__.")
        text = _FASTTEXT_LABEL.sub("", line.text).strip()
        return Record(line, {"text": text, "label": labels if labels[1:] else labels[0]}, is_row=True)

    return reading.sift(record, (line for line in lines if line.text.strip()))


def is_plain_text(path: Path, reading: Reading, is_header: Callable[[Sequence[str]], bool]) -> bool:
    """Whether the file is a .txt with a text on each line, and holds no table, JSON or labels."""
    if suffix(path) != ".txt":
        return False
    first, pieces = first_piece(path, Reading(reading.settings, quiet=True))
    if first is None:
        return True
    if is_json(path, first) or is_fasttext(path, first) or is_header(re.split("[\t;,|]", first.text)):
        return False
    lines = [line.text for line in itertools.islice(pieces, SAMPLE_RECORDS) if line.text.strip()]
    delimiters = "\t;,|" if len(lines) > 4 else "\t"  # A few sentences may well have as many commas each.
    counts = ({line.count(delimiter) for line in lines} for delimiter in delimiters)
    return not any(len(found) == 1 and found != {0} for found in counts)


def plain_records(path: Path, reading: Reading) -> Iterator[Record]:
    reading.tell("plain", f"Each line of {path} is read as one text.")
    lines = (line for line in read_lines(path, reading) if line.text.strip())
    return reading.sift(lambda line: Record(line, {"text": line.sound_text().strip()}, is_row=True), lines)


def _root(paths: Sequence[Path]) -> Path:
    return Path(os.path.commonpath([path.absolute().parent for path in paths]))


def class_folders(paths: Sequence[Path]) -> list[Path]:
    """The files that lie in folders below the one that holds them all, if they are named as texts are."""
    root = _root(paths) if paths else None
    inside = [path for path in paths if path.absolute().parent != root]
    return inside if inside and suffix(inside[0]) in (".txt", ".md", ".eml", "") else []


def folder_records(paths: Sequence[Path], reading: Reading) -> Iterator[Record]:
    """A record for each file, with its folder's name as the label."""
    root = _root(paths)
    texts = class_folders(paths)
    if deep := [path for path in texts if path.absolute().parent.parent != root]:
        raise UserError(f"{deep[0]} lies several folders below {root}. Give the folder that holds one for each class.")
    texts = [path for path in texts if not _UNLABELLED.fullmatch(path.parent.name)]
    if loose := sorted(set(paths).difference(texts)):
        reading.warn("loose", f"Left out, as it is in no class's folder: {name_files(loose)}.")
    reading.tell("folders", f"Each file in {root} is read as one text, and its folder as its label.")
    for path in texts:
        text = whole_text(read_pieces(path, reading), limits.RECORD_CHARACTERS).strip()
        yield Record(Line(str(path), 1, ""), {"text": text, "label": path.absolute().parent.name}, is_row=True)


_ANSWERS = ("accept", "reject", "ignore")


def prodigy_label(records: Iterable[Record]) -> str | None:
    """The one label that Prodigy asked about for every record, or None if there are several."""
    only = None
    for record in records:
        label = record.fields.get("label")
        if record.fields.get("answer") not in _ANSWERS or not isinstance(label, str) or only not in (None, label):
            return None
        only = label
    return only


def prodigy_answers(records: Iterable[Record], only: Callable[[], str | None], reading: Reading) -> Iterator[Record]:
    """The records, as their annotator's answers leave them. In Prodigy's export, a label is only the question.

    To reject the `only` label is to give the other class. Among several labels, it does not say which is right.
    """
    first: Line | None = None
    left_out = 0
    for record in records:
        answer = record.fields.get("answer")
        if answer == "reject" and (label := only()):
            yield record._replace(fields=record.fields | {"label": f"not {label}"})
        elif answer in ("reject", "ignore"):
            first = first or record.line
            left_out += 1
        else:
            yield record
    if first:
        message = f"{left_out:,} text(s) were rejected or ignored, and are left out. The first is at {first.where}."
        reading.tell("rejected", message)
