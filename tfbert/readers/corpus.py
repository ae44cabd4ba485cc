"""Reads a corpus as a stream of passages, so that no document has to fit in memory."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from more_itertools import spy, take

from tfbert.config import CorpusSettings
from tfbert.errors import UserError
from tfbert.readers.delimited import IsHeader
from tfbert.readers.json_files import is_json, json_records
from tfbert.readers.lines import Line, first_piece, is_binary_table, read_lines, suffix
from tfbert.readers.reading import Reading
from tfbert.readers.records import SAMPLE_RECORDS, Record, find_name, tell_columns
from tfbert.readers.tables import Header, read_table

PASSAGE_CHARACTERS = 2**16
# A stop, with any closing marks, unless it follows an initial or comes before a lower-case letter; or a Chinese stop.
# It begins with one set of characters, which is searched for several times faster than alternatives are.
_SENTENCE_END = re.compile(
    r"""[.!?।؟。！？](?:(?<=[.!?।؟])(?<!\b[A-Z]\.)["')\]”’»]*[ \t]+(?=[^a-z \t])|(?<=[。！？])[。！？]*[」』”）]*)"""
)
WIKI_OPENING = '<doc id="'
_WIKI_CLOSING = "</doc>"
_MARKUP = re.compile(r"\s*<(\?xml |!doctype html|html[ >]|mediawiki )", re.IGNORECASE)


class Passage(NamedTuple):
    """A document of the corpus, or a part of a long one."""

    text: str
    opens_document: bool


def read_corpus(
    paths: Iterable[Path], settings: CorpusSettings | None = None, reading: Reading | None = None
) -> Iterator[Passage]:
    """The passages of these files.

    A document is a record, a `<doc>` of WikiExtractor's, or plain text up to a blank line or the end of its file.
    """
    settings = settings or CorpusSettings()
    reading = reading or Reading(settings)
    field = settings.text_field
    for path in paths:
        if is_delimited(path) or is_binary_table(path):
            header = Header(lambda cells: find_name(field, cells) is not None)
            yield from _from_records(read_table(path, settings, reading, header), field, reading)
            continue
        first, pieces = first_piece(path, reading)
        if first:
            yield from from_pieces(path, first, pieces, field, reading)


def is_delimited(path: Path) -> bool:
    return suffix(path) in (".csv", ".tsv")


def from_pieces(path: Path, first: Line, pieces: Iterable[Line], field: str, reading: Reading) -> Iterator[Passage]:
    """The passages in some lines of a file that is no table. The file's `first` line tells its format."""
    if is_json(path, first):
        return _from_records(json_records(first, pieces, reading), field, reading)
    is_wiki = first.text.startswith(WIKI_OPENING)
    if not is_wiki and (suffix(path) in (".html", ".htm", ".xml") or _MARKUP.match(first.text)):
        raise UserError(f"{path} would be read with its markup. Give a corpus as plain text or JSON Lines.")
    return _from_text(pieces, is_wiki, reading)


def _from_records(records: Iterable[Record], field: str, reading: Reading) -> Iterator[Passage]:
    sample, records = spy(records)
    if sample and (name := find_name(field, sample[0].fields)):
        tell_columns(reading, {"text": name}, sample[0].fields)
    for text in reading.sift(lambda record: record.text(field, "--text-field names another."), records):
        yield from _passages(text, opens_document=True)


def _from_text(pieces: Iterable[Line], is_wiki: bool, reading: Reading) -> Iterator[Passage]:
    """The passages of plain text. A long line is cut where it would be if it came in one piece."""
    opens_document = True
    held = ""  # The end of the last piece, whose line goes on.
    for piece in pieces:
        if piece.flaw:
            reading.skip(piece.error(piece.flaw))
        text = held if piece.flaw else held + piece.text
        held = ""
        if is_wiki and text.startswith((WIKI_OPENING, _WIKI_CLOSING)):
            opens_document = True
        elif not text.strip():
            opens_document |= not (is_wiki or piece.flaw)
        else:
            passages = list(_passages(text, opens_document))
            opens_document = False
            if piece.goes_on:
                held, opens_document = passages.pop()
            yield from passages


def _passages(text: str, opens_document: bool) -> Iterator[Passage]:
    start = 0
    while len(text) - start > PASSAGE_CHARACTERS:
        limit = start + PASSAGE_CHARACTERS
        breaks = (text.rfind(mark, start, limit) for mark in ("\n", ". ", "。", " "))
        end = next((found + 1 for found in breaks if found > start), limit)
        yield Passage(text[start:end], opens_document and start == 0)
        start = end
    yield Passage(text[start:], opens_document and start == 0)


def split_sentences(text: str) -> list[str]:
    """Splits at line breaks and at what looks like a sentence's end. A wrong guess only moves a cut."""
    return _SENTENCE_END.sub(lambda end: end[0].rstrip(" \t") + "\n", text).split("\n")


def sentence_starts(text: str) -> list[int]:
    """Where the sentences after the first begin. A lone line break is a space, as in text that is wrapped."""
    ends = {found.end() for found in _SENTENCE_END.finditer(text.replace("\n", " "))}
    return sorted(ends.union(found.end() for found in re.finditer(r"\n\s*\n\s*", text)) - {0, len(text)})


def is_plain_text(path: Path, reading: Reading, is_header: IsHeader) -> bool:
    """Whether the file is a .txt with a text on each line, and holds no table or JSON."""
    if suffix(path) != ".txt":
        return False
    first, pieces = first_piece(path, reading.quiet())
    if first is None:
        return True
    if is_json(path, first) or is_header(re.split("[\t;,|]", first.text)):
        return False
    lines = [line.text for line in take(SAMPLE_RECORDS, pieces) if line.text.strip()]
    delimiters = "\t;,|" if len(lines) > 4 else "\t"  # A few sentences may well have as many commas each.
    counts = ({line.count(delimiter) for line in lines} for delimiter in delimiters)
    return not any(len(found) == 1 and found != {0} for found in counts)


def plain_records(path: Path, reading: Reading) -> Iterator[Record]:
    reading.tell("plain", f"Each line of {path} is read as one text.")
    lines = (line for line in read_lines(path, reading) if line.text.strip())
    return reading.sift(lambda line: Record(line, {"text": line.sound_text().strip()}, is_row=True), lines)
