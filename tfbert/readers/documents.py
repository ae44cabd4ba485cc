"""Documents to search among, and their passages."""

import bisect
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from more_itertools import take

from tfbert import limits, urls
from tfbert.config import TableSettings
from tfbert.errors import BadRecord
from tfbert.readers.cells import one_label
from tfbert.readers.corpus import is_plain_text, plain_records, sentence_starts
from tfbert.readers.delimited import IsHeader
from tfbert.readers.json_files import is_json
from tfbert.readers.lines import Line, first_piece, read_lines, read_pieces, suffix, whole_text
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record, first_name, named_column, tell_columns, with_title
from tfbert.readers.tables import header_with, read_table

TEXTS = ("text", "body", "content", "contents")
IDS = ("_id", "id", "docid", "url")
_PROSE_FILES = (".md", ".markdown", ".rst")
_OTHER_FILES = re.compile(r"\.(pdf|docx?|odt|rtf|pptx?|epub|x?html?|xml|png|jpe?g|gif|svg)")
_OPENING = re.compile(r"(---\n(?s:.*?)\n---\n)?\s*(# +(?P<title>.+)\n\s*)?")  # Markdown's front matter and heading.
_BLANK_LINE = re.compile(r"\n[ \t\r]*\n")
_SHORT = 6  # A paragraph is short if so many would fit in a passage.
_LINES_SEEN = 1000


class Document(NamedTuple):
    line: Line
    id: str
    title: str
    text: str
    start: int = 0  # Where the text begins in its file, if that is the document.

    @property
    def titled(self) -> str:
        return with_title(self.title, self.text)


def read_collection(
    paths: Sequence[Path], settings: TableSettings, reading: Reading, text_column: str | None = None
) -> Iterator[Document]:
    for path in paths:
        yield from read_documents(path, settings, reading, len(paths) > 1, text_column)


def read_documents(
    path: Path, settings: TableSettings, reading: Reading, has_siblings: bool | None, text_column: str | None = None
) -> Iterator[Document]:
    """A table's rows, with a text and perhaps a title, or a text file as one document.

    A lone .txt without paragraphs has a document on each line. Where `has_siblings` is None, every .txt has.
    """
    header = header_with(*([name] for name in TEXTS), given=[text_column] if text_column else ())
    if _OTHER_FILES.fullmatch(suffix(path)):
        reading.skip(BadRecord(f"{path}: not plain text. Convert it to Markdown or text first."))
        return
    if not is_text_file(path, reading, header.is_known, bool(has_siblings)):
        documents = _from_records(read_table(path, settings, reading, header), text_column, reading)
    elif suffix(path) != ".txt" or has_siblings or (has_siblings is False and _has_paragraphs(path, reading)):
        documents = iter([_whole_file(path, reading)])
    else:
        documents = _from_records(plain_records(path, reading), None, reading)
    for document in documents:
        if document.titled:
            yield document
        else:
            reading.warn("empty", f"{document.line.where} has no text, and is left out.")


def is_text_file(path: Path, reading: Reading, is_header: IsHeader, has_siblings: bool) -> bool:
    """Whether a file holds prose and no table. Among others, a .txt is a table only with a header or a tab on top."""
    if suffix(path) != ".txt":
        return suffix(path) in _PROSE_FILES or bool(_OTHER_FILES.fullmatch(suffix(path)))
    if not has_siblings:
        return is_plain_text(path, reading, is_header)
    first, _ = first_piece(path, reading.quiet())
    return not (
        first and (is_json(path, first) or "\t" in first.text.strip() or is_header(re.split("[;,|]", first.text)))
    )


def _has_paragraphs(path: Path, reading: Reading) -> bool:
    return (
        "\n\n" in "\n".join(line.text.strip() for line in take(_LINES_SEEN, read_lines(path, reading.quiet()))).strip()
    )


def _whole_file(path: Path, reading: Reading) -> Document:
    text = whole_text(read_pieces(path, reading), limits.RECORD_CHARACTERS)
    opening = _OPENING.match(text)
    assert opening
    title = (opening["title"] or "").strip()
    return Document(
        Line(str(path), 1, ""), urls.as_urls(str(path)), title, text[opening.end() :].rstrip(), opening.end()
    )


def _from_records(records: Iterable[Record], text_column: str | None, reading: Reading) -> Iterator[Document]:
    columns: dict[str, str | None] = {}
    names: Iterable[str] = ()

    def document(record: Record) -> Document:
        nonlocal columns, names
        if record.fields.keys() != names:
            text = named_column(record, text_column) or first_name(TEXTS, record) or "text"
            record.get(text, "--text-column names another.")
            columns = {"id": first_name(IDS, record, text), "title": first_name(["title"], record, text), "text": text}
            names = record.fields.keys()
            if len(names) > 1:
                tell_columns(reading, columns, names)
        filled = {role: name for role, name in columns.items() if name and record.fields[name] not in (None, "")}
        name = (
            one_label(record.fields[filled["id"]], record.line, filled["id"]) if "id" in filled else record.line.where
        )
        title, text = (record.text(filled[role]) if role in filled else "" for role in ("title", "text"))
        return Document(record.line, name, title, text)

    return reading.sift(document, records)


def cut(text: str, starts: Sequence[int], room: int) -> list[slice]:
    """Cuts a text into passages. `starts` says where each of its tokens begins, and a passage has at most `room`.

    A passage is a paragraph, as two subjects would blur each other. A short one, such as a heading, joins the next.
    """
    shortest = max(room // _SHORT, 1)
    paragraphs = [0]
    for found in _BLANK_LINE.finditer(text):
        token = bisect.bisect_left(starts, found.end())
        if min(token - paragraphs[-1], len(starts) - token) >= shortest:
            paragraphs.append(token)
    sentences = [bisect.bisect_left(starts, place) for place in sentence_starts(text)] if len(starts) > room else []
    cuts = []
    for first, after in itertools.pairwise([*paragraphs, len(starts)]):
        cuts.append(first)
        while after - cuts[-1] > room:
            cuts.append(_next_cut(text, starts, sentences, range(cuts[-1], after), room))
    places = [0, *(starts[token] for token in cuts[1:]), len(text)]
    return [slice(start, end) for start, end in itertools.pairwise(places) if not start or text[start:end].strip()]


def _next_cut(text: str, starts: Sequence[int], sentences: Sequence[int], left: range, room: int) -> int:
    """Where the first of about equal parts of some tokens ends: with a sentence, or else with a word, if it can."""
    size = math.ceil(len(left) / math.ceil(len(left) / room))
    allowed = left[max(size // 2, 1) : room + 1]
    ends = sentences[bisect.bisect_left(sentences, allowed.start) : bisect.bisect_left(sentences, allowed.stop)]
    ends = ends or [token for token in allowed if " " in text[max(starts[token] - 1, 0) : starts[token] + 1]]
    return min(ends, key=lambda token: abs(token - left[size]), default=left[size])
