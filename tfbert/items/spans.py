"""Texts with character spans. Those of a whole file show how it counts their offsets, and whether they are right."""

import bisect
import collections
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tfbert.errors import UserError
from tfbert.formats.base import CHARACTERS, UTF_16, Format, Offsets, Source
from tfbert.items.checks import Sign, UnreadFields
from tfbert.readers.cells import unpacked
from tfbert.readers.lines import Line, new_tuple
from tfbert.readers.records import Record, find_name, name_key, show, tell_columns
from tfbert.storage.paths import name_files
from tfbert.streams import Spool

TEXTS = ("text", "data", "content", "sentence")
_SPANS = ("spans", "entities", "ents", "annotations", "label", "labels")
_WAYS = (CHARACTERS, UTF_16, CHARACTERS._replace(crlf=1), UTF_16._replace(crlf=1))
_COUNTED_TWO_WAYS = re.compile("\r\n|[\U00010000-\U0010ffff]")
_WITHIN_WORD = re.compile("(?<=[0-9A-Za-zÀ-ÖØ-öø-ӿ])[0-9A-Za-zÀ-ÖØ-öø-ӿ]")  # Latin, Greek or Cyrillic.
_SPACING = re.compile(r"\s|\\n")  # Label Studio drops a quote's line breaks, or writes them with a backslash.
_MOST_CUT = 0.25  # The share of a file's spans that may cut a word.
_OVERLAPPING = "overlap a longer one, so that a tagger cannot give both"
_BLANK = "are blank, and are left out"


class Span(NamedTuple):
    """A labelled stretch of a text, by its characters."""

    start: int
    end: int  # The character after its last.
    label: str


class SpannedText(NamedTuple):
    """A text with the spans that were marked in it."""

    line: Line
    text: str
    spans: Sequence[Span]

    @property
    def entities(self) -> set[Span]:
        """The spans without any spaces at their ends."""
        return {span for span in (trimmed(self.text, span) for span in self.spans) if span.start < span.end}

    @property
    def is_tidy(self) -> bool:
        """Whether the spans are entities as they stand, in order and without overlaps."""
        _, text, spans = self
        done = 0
        for start, end, _ in spans:
            if start < done or text[start].isspace() or text[end - 1].isspace():
                return False
            done = end
        return True


class _Written(NamedTuple):
    """A text with its spans' offsets as its file has them, and the text that the file quotes for each, if any."""

    item: SpannedText
    quotes: Sequence[str | None]

    def counted(self, way: Offsets) -> list[Span]:
        """The spans in characters, if the file counts in that way."""
        if way == CHARACTERS:
            return list(self.item.spans)
        places = []  # Of the emoji and CRLFs, as the file counts.
        shifts = [0]
        for found in _COUNTED_TWO_WAYS.finditer(self.item.text):
            places.append(found.start() - shifts[-1])
            shifts.append(shifts[-1] + len(found[0]) - (way.crlf if found[0] == "\r\n" else way.emoji))

        def moved(offset: int) -> int:
            return offset + shifts[bisect.bisect_left(places, offset)]

        return [Span(moved(start), moved(end), label) for start, end, label in self.item.spans]

    def misfits(self, way: Offsets) -> int:
        pairs = zip(self.counted(way), self.quotes, strict=True)
        return sum(not _fits(self.item.text, span, quote) for span, quote in pairs)


def read_spans(source: Source, format: Format, records: Iterable[Record]) -> Iterator[SpannedText]:
    """One file's texts. From the first whose offsets can be counted in two ways, they wait until all are read."""
    reading = source.reading
    misfits = collections.Counter[Offsets]()
    waiting = Spool()
    spans = 0
    cuts = 0  # Spans that begin or end within a word.
    first_cut = ""
    after_emoji: Line | None = None  # The first text whose spans depend on how an emoji is counted.

    def checked(item: SpannedText, quotes: Sequence[str | None]) -> SpannedText:
        nonlocal spans, cuts, first_cut
        line, text, own = item
        for span, quote in zip(own, quotes):  # noqa: B905
            if quote is None and _cuts_a_word(text, span):
                cuts += 1
                first_cut = first_cut or f"{text[span.start : span.end][:40]!r} ({line.where})"
        spans += len(own)
        return item

    def placed(written: _Written, ways: Sequence[Offsets]) -> SpannedText:
        return checked(_placed(written, ways, source), written.quotes)

    def unless_in_doubt(written: _Written) -> SpannedText | None:
        nonlocal after_emoji
        item, quotes = written
        if quotes and _is_counted_two_ways(item.text):
            misfits.update({way: written.misfits(way) for way in _WAYS})
            if not after_emoji and written.counted(CHARACTERS) != written.counted(UTF_16):
                after_emoji = item.line
        if misfits:
            waiting.keep(written)
            return None
        for span, quote in zip(item.spans, quotes):  # noqa: B905
            _check(item, span, quote)
        return checked(item, quotes)

    yield from filter(None, reading.sift(unless_in_doubt, _written(source, format, records)))
    given = source.settings.offsets
    ways = [way for way in _WAYS if given in (None, "characters" if way.emoji == 1 else "utf-16")]
    ways.sort(key=lambda way: (misfits[way], way.crlf != 2, way.emoji != format.offsets.emoji))
    is_tie = misfits[ways[0]] == misfits[ways[0]._replace(emoji=1)]
    if after_emoji and ways[0].emoji == 2 and is_tie and not given:  # A text without spaces has no edges that tell.
        raise after_emoji.refusal(
            "the spans do not show how an emoji is counted. Give --offsets utf-16 if they were marked in a browser, "
            "or --offsets characters if a script has made them, or a project that counts grapheme clusters."
        )
    yield from reading.sift(lambda written: placed(written, ways), waiting)
    if cuts > max(_MOST_CUT * spans, 1):
        reading.doubt(
            f"{cuts:,} of {spans:,} spans begin or end within a word, such as {first_cut}. Offsets count "
            "from 0, and an end is the character after the last. Has the text been changed?"
        )


def _written(source: Source, format: Format, records: Iterable[Record]) -> Iterator[_Written]:
    settings = source.settings
    wanted = [settings.tag_column] if settings.tag_column else _SPANS
    ignored = [name_key(name) for name in (settings.ignore_columns or "").split(",")]
    keys = {name_key(name) for name in wanted}.difference(ignored)
    others = [] if settings.tag_column else [Sign(".*", _are_spans, "spans", "Give --tag-column with the right field")]
    unread = UnreadFields(source, format, [*wanted, *TEXTS, settings.word_column], others)
    columns: set[str] = set()  # Those that have held a list so far.
    first = None

    @functools.lru_cache(64)
    def columns_among(names: tuple[str, ...]) -> tuple[str, list[str]]:
        """The text's column, and those that may hold spans."""
        usual = next(filter(None, (find_name(name, names) for name in TEXTS)), "text")
        return settings.word_column or usual, [name for name in names if name_key(name) in keys]

    @functools.cache
    def tell(text_column: str, span_column: str) -> None:
        tell_columns(source.reading, {"text": text_column, "spans": span_column}, ())

    def written(record: Record) -> _Written:
        nonlocal first
        first = first or record
        unread.check(record)
        line, fields, _ = record
        text_column, span_columns = columns_among(tuple(fields))
        text = record.text(text_column, "--word-column names the text.")
        filled = None  # The column that holds the entries.
        entries = []
        for name in span_columns:
            cell = unpacked(fields[name])
            if name not in columns and _may_be_spans(cell):
                columns.add(name)
            if cell and name in columns:
                if filled is None:
                    filled, entries = name, cell
                elif source.reading.rules.reads_by_format:
                    raise line.refusal(f"{filled!r} and {name!r} both hold spans. Give --tag-column with one.")
        if not isinstance(entries, list):
            raise line.error(f"{filled!r} must be a list of spans, not {show(entries)}.")
        if entries:
            tell(text_column, filled)
        spans = []
        quotes = []
        for entry in entries:
            span, quote = _span(entry, line)
            spans.append(span)
            quotes.append(quote)
        place = new_tuple(Line, (line.source, line.number, "", line.unit, "", False, "\n"))
        return new_tuple(_Written, (new_tuple(SpannedText, (place, text, spans)), quotes))

    yield from source.reading.sift(written, records)
    if first and not columns:
        raise UserError(
            f"No record of {source.path} has a list in {' or '.join(wanted[:2])}. --tag-column names another."
        )


def _may_be_spans(cell: Any) -> bool:
    """Whether a cell is no class, nor a list of classes. It may be JSON that is broken."""
    if isinstance(cell, list):
        return not cell or isinstance(cell[0], list | dict)
    return isinstance(cell, dict) or str(cell).startswith(("[{", "[["))


def _parts(entry: Any) -> tuple[Any, Any, Any, Any] | None:
    """A span's start, end and label, and the text that it quotes, in any of their usual layouts."""
    match entry:
        case [start, end, label]:
            return start, end, label, None
        case {"start": start, "end": end} | {"start_offset": start, "end_offset": end} | {"span": [start, end]}:
            label = entry["label"] if "label" in entry else entry.get("labels", entry.get("type"))
            return start, end, label, entry.get("text", entry.get("name") if "span" in entry else None)
    return None


def _are_spans(cell: Any) -> bool:
    entries = unpacked(cell)
    parts = _parts(entries[0]) if isinstance(entries, list) and entries else None
    return parts is not None and isinstance(parts[0], int) and isinstance(parts[2], str | list)


def _span(entry: Any, line: Line) -> tuple[Span, str | None]:
    parts = _parts(entry)
    if not parts:
        raise line.error(f"a span needs a start, an end and a label, and {show(entry)} is not such.")
    first, after, label, quote = parts
    start = _offset(first, line)
    end = _offset(after, line)
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    if type(label) not in (str, int) or not (name := str(label).strip()):
        raise line.error(f"the span from {start} to {end} must have one label, not {show(label)}.")
    return new_tuple(Span, (start, end, name)), quote if isinstance(quote, str) else None


def _offset(value: Any, line: Line) -> int:
    if type(value) is int and 0 <= value < 10**12:
        return value
    whole = re.fullmatch(r"(\d{1,12})(\.0)?", str(value))  # pandas may have written it as 22.0.
    if not whole:
        raise line.error(f"a span's offset must be a whole number, not {show(value)}.")
    return int(whole[1])


def _placed(written: _Written, ways: Sequence[Offsets], source: Source) -> SpannedText:
    """The text with its spans counted in the first of the `ways` in which all fit, or else in the very first.

    A span that quotes its text may have been made by another program than the others, so each is counted alone.
    """
    line, text, as_written = written.item
    best = CHARACTERS
    if source.settings.text_as_written:
        best = next((way for way in ways if not written.misfits(way)), ways[0])
    spans = []
    for quote, *candidates in zip(written.quotes, *map(written.counted, dict.fromkeys([best, *ways])), strict=True):
        span = next((one for one in candidates if quote is None or _fits(text, one, quote)), candidates[0])
        _check(written.item, span, quote)
        spans.append(span)
    if spans != as_written:
        source.reading.tell("offsets", "Some spans count an emoji as two characters or a CRLF as one, and are read so.")
    return SpannedText(line, text, spans)


def _check(item: SpannedText, span: Span, quote: str | None) -> None:
    line, text, _ = item
    start, end, _ = span
    if quote is not None and not _fits(text, span, quote):
        found = text[start:end][:40]
        raise line.error(f"the span {quote[:40]!r} has the offsets of {found!r}. Has the text been changed?")
    if not 0 <= start < end <= len(text):
        raise line.error(f"the span from {start} to {end} is not within the text's {len(text):,} characters.")


def _is_counted_two_ways(text: str) -> bool:
    return "\r\n" in text or len(text.encode("utf-16-le", "surrogatepass")) > 2 * len(text)


def _fits(text: str, span: Span, quote: str | None) -> bool:
    """Whether a span has the text that it quotes, or else lies on the edges of words."""
    inner = text[span.start : span.end]
    if quote is None:
        return span.end <= len(text) and inner == inner.strip() != "" and not _cuts_a_word(text, span)
    return span.end <= len(text) and (inner == quote or _SPACING.sub("", inner) == _SPACING.sub("", quote))


def _cuts_a_word(text: str, span: Span) -> bool:
    return bool(_WITHIN_WORD.match(text, span.start) or _WITHIN_WORD.match(text, span.end))


def trimmed(text: str, span: Span) -> Span:
    inner = text[span.start : span.end]
    return Span(span.end - len(inner.lstrip()), span.start + len(inner.rstrip()), span.label)


def without_overlaps(spans: Iterable[Span]) -> list[Span]:
    """The spans in order, with only the longest of any that overlap."""
    spans = sorted(spans)
    if all(one.end <= other.start for one, other in itertools.pairwise(spans)):
        return spans
    kept = []
    taken = set[int]()
    for span in sorted(spans, key=lambda span: (span.start - span.end, span)):
        places = range(span.start, span.end)
        if taken.isdisjoint(places):
            taken.update(places)
            kept.append(span)
    return sorted(kept)


def with_lost_spans_told(items: Iterable[SpannedText], source: Source, format: Format) -> Iterator[SpannedText]:
    """Passes on one file's items. It names the first spans that cannot be trained on, and counts them all."""
    counts = collections.Counter[str]()
    for item in items:
        if item.is_tidy:
            yield item
            continue
        entities = item.entities
        lost = [(_BLANK, span) for span in item.spans if not item.text[span.start : span.end].strip()]
        lost += [(_OVERLAPPING, span) for span in sorted(entities.difference(without_overlaps(entities)))]
        for problem, span in lost:
            counts[problem] += 1
            shown = f"{item.text[span.start : span.end][:40]!r} ({span.label!r})"
            source.reading.warn(problem, f"{item.line.where}: {shown} is among the spans that {problem}.")
        yield item
    if counts:
        told = "; ".join(f"{count:,} {problem}" for problem, count in counts.items())
        read = name_files(source.paths) if format.takes_all_files else source.path
        source.reading.warn("spans", f"Of the spans in {read}, {told}.")
