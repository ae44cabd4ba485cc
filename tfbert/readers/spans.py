"""Texts with character spans, as Prodigy, doccano and Label Studio write them."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tfbert.config import TagSettings
from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record, find_name, name_key, show, tell_columns
from tfbert.readers.tables import Header

_SPANS = ("spans", "entities", "annotations", "label", "labels")
_TEXTS = ("text", "data", "content", "sentence")
CSV_HEADER = Header(lambda cells: any(name_key(cell) in _TEXTS for cell in cells))
SAMPLE_TEXTS = 1000  # Of which one must have a span.
_WITHIN_WORD = re.compile("(?<=[0-9A-Za-zÀ-ÖØ-öø-ӿ])[0-9A-Za-zÀ-ÖØ-öø-ӿ]")  # Latin, Greek or Cyrillic.


class Span(NamedTuple):
    """A labelled stretch of a text, by its characters."""

    start: int
    end: int  # The character after its last.
    label: str


_Quoted = tuple[Span, str | None]  # With the text that the file gives for it.


class SpannedText(NamedTuple):
    """A text with the spans that were marked in it."""

    line: Line
    text: str
    spans: Sequence[Span]


def is_csv_with_spans(start: Iterable[Line]) -> bool:
    """Whether these lines have spans as JSON in their cells, as Label Studio exports them."""
    return any('""start""' in line.text for line in start)


def spans_column(sample: Sequence[Record], given: str | None) -> str | None:
    """The field in which these records have spans, if they do and have no list of words."""
    if any(_is_words(record.fields.get(name)) for record in sample for name in ("tokens", "words")):
        return None
    for name in [given] if given else _SPANS:
        cells = (_listed(record.get(name)) for record in sample if find_name(name, record.fields))
        if any(isinstance(cell, list) and cell and isinstance(cell[0], list | dict) for cell in cells):
            return name
    return None


def read_spans(
    records: Iterable[Record], column: str, settings: TagSettings, reading: Reading
) -> Iterator[SpannedText]:
    """The texts with the spans in their `column`. Those rejected, skipped or never annotated are left out."""
    left_out: list[Line] = []

    def spanned(record: Record) -> SpannedText | None:
        entries = _entries(record, column)
        if entries is None:
            left_out.append(record.line._replace(text=""))
            return None
        data = record.fields.get("data")  # Label Studio has the text in there.
        fields = record._replace(fields=data) if isinstance(data, dict) else record
        name = settings.word_column or next((name for name in _TEXTS if find_name(name, fields.fields)), "text")
        text = fields.text(name, "--word-column names the text.")
        tell_columns(reading, {"text": name, "spans": column}, ())
        given = [_span(entry, record.line) for entry in entries]
        counted = _recounted(text, given) if settings.text_as_written else given
        if counted != given:
            reading.tell("offsets", "Some spans count an emoji as two characters or a CRLF as one, and are read so.")
        spans = [_placed(span, quoted, text, record.line) for span, quoted in counted]
        return SpannedText(record.line._replace(text=""), text, spans)

    yield from filter(None, reading.sift(spanned, records))
    if left_out:
        reading.tell(
            "rejected",
            f"{len(left_out):,} text(s) were rejected, skipped or not annotated, and are left out. "
            f"The first is at {left_out[0].where}.",
        )


def _is_words(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


def _listed(cell: Any) -> Any:
    """The cell, or the list that it holds as JSON, as a spreadsheet's does."""
    try:
        return json.loads(cell) if isinstance(cell, str) and cell.lstrip().startswith("[") else cell
    except (ValueError, RecursionError):
        return cell


def _entries(record: Record, column: str) -> list[Any] | None:
    """A record's spans as its tool wrote them, or None if its text is to be left out."""
    if record.fields.get("answer") in ("reject", "ignore"):
        return None
    entries = (_listed(record.get(column)) if find_name(column, record.fields) else None) or []
    if not isinstance(entries, list):
        raise record.line.error(f"{column!r} must be a list of spans, not {show(entries)}.")
    if not (column == "annotations" and isinstance(record.fields.get("data"), dict)):
        return entries
    # Label Studio has an entry for each time that a text was annotated.
    done = [entry for entry in entries if isinstance(entry, dict) and not entry.get("was_cancelled")]
    if not done:
        return None
    results = ([entry for entry in done if entry.get("ground_truth")] or done)[-1].get("result") or []
    if not isinstance(results, list):
        raise record.line.error(f"'result' must be a list, not {show(results)}.")
    values = (result.get("value") for result in results if isinstance(result, dict))
    return [value for value in values if isinstance(value, dict) and "labels" in value]  # Not relations or choices.


def _span(entry: Any, line: Line) -> _Quoted:
    quoted = None
    match entry:
        case [first, after, label]:
            pass
        case {"start": first, "end": after} | {"start_offset": first, "end_offset": after}:
            label = entry.get("label", entry.get("labels"))
            quoted = entry.get("text")
        case _:
            raise line.error(f"a span needs a start, an end and a label, and {show(entry)} is not such.")
    start = _offset(first, line)
    end = _offset(after, line)
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    if type(label) not in (str, int) or not str(label).strip():
        raise line.error(f"the span from {start} to {end} must have one label, not {show(label)}.")
    return Span(start, end, str(label).strip()), quoted if isinstance(quoted, str) else None


def _recounted(text: str, spans: list[_Quoted]) -> list[_Quoted]:
    """The spans in characters, if they fit only as a browser counts: an emoji as two, or a CRLF as one."""

    def fits(span: Span, quoted: str | None) -> bool:
        inner = text[span.start : span.end]
        if quoted is not None:
            return _is_same(inner, quoted)
        cuts = any(_WITHIN_WORD.match(text, edge) for edge in span[:2])
        return span.end <= len(text) and inner == inner.strip() != "" and not cuts

    if all(itertools.starmap(fits, spans)):
        return spans
    for emoji, crlf in ((2, 2), (1, 1), (2, 1)):
        places = [0]  # For each offset, the character at which it points.
        for found in re.finditer(r"\r\n|.", text, re.DOTALL):
            units = emoji if found[0] > "\uffff" else 1
            places += [found.end()] * (crlf if found[0] == "\r\n" else units)
        if all(span.start < span.end < len(places) for span, _ in spans):
            moved = [(span._replace(start=places[span.start], end=places[span.end]), quoted) for span, quoted in spans]
            if all(itertools.starmap(fits, moved)):
                return moved
    return spans


def _placed(span: Span, quoted: str | None, text: str, line: Line) -> Span:
    """The span, once it is known to lie within the text and to match the part that the file has `quoted`."""
    start, end, label = span
    if quoted is not None and not _is_same(text[start:end], quoted):
        found = text[start:end]
        start, end = (_from_utf16(text, units) for units in (start, end))  # A browser counts an emoji as two.
        if not _is_same(text[start:end], quoted):
            raise line.error(f"the span {quoted[:40]!r} has the offsets of {found[:40]!r}. Has the text been changed?")
    if not 0 <= start < end <= len(text):
        raise line.error(f"the span from {start} to {end} is not within the text's {len(text):,} characters.")
    return Span(start, end, label)


def _offset(value: Any, line: Line) -> int:
    whole = re.fullmatch(r"(\d{1,12})(\.0)?", str(value))  # pandas may have written it as 22.0.
    if not whole:
        raise line.error(f"a span's offset must be a whole number, not {show(value)}.")
    return int(whole[1])


def _is_same(found: str, quoted: str) -> bool:
    """Whether two texts differ only in white space. Label Studio writes a span's line breaks with a backslash."""
    return found.replace("\\n", " ").split() == quoted.replace("\\n", " ").split()


def _from_utf16(text: str, units: int) -> int:
    return len(text.encode("utf-16-le", "surrogatepass")[: 2 * units].decode("utf-16-le", "surrogatepass"))
