"""Reads tagged sentences from CoNLL columns, tables with a row for each word, or records with lists or spans."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from more_itertools import spy

from tfbert.config import TableSettings, TagSettings
from tfbert.readers.conll import SENTENCE_NAME, TAG, TaggedSentence, is_header, read_conll
from tfbert.readers.delimited import SAMPLE_ROWS, Row, delimited_rows
from tfbert.readers.json_files import is_json, json_records
from tfbert.readers.lines import Line, first_piece, is_parquet, is_workbook, suffix, whole_lines
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record, find_name, name_key, tell_columns
from tfbert.readers.spans import CSV_HEADER, SAMPLE_TEXTS, SpannedText, is_csv_with_spans, read_spans, spans_column
from tfbert.readers.tables import parquet_records, sheet_rows, text_table
from tfbert.streams import look_ahead

_WORDS = ("tokens", "words")
_TAGS = ("tags", "ner_tags", "labels", "ner")


class WrittenSentence(NamedTuple):
    """A `TaggedSentence` whose record also has the text that its words were split from."""

    lines: Sequence[Line]
    words: Sequence[str]
    tags: Sequence[str]
    text: str


Tagged = TaggedSentence | WrittenSentence | SpannedText


def read_tagged(paths: Iterable[Path], settings: TagSettings, reading: Reading | None = None) -> Iterator[Tagged]:
    """The sentences or spanned texts of these files, with names in place of any tags that are numbers."""
    reading = reading or Reading(settings)
    names = settings.tag_names.split(",") if settings.tag_names else []

    def named(item: Tagged) -> Tagged:
        if isinstance(item, SpannedText):
            return item
        pairs = zip(item.lines, item.tags, strict=True)
        return item._replace(tags=[_named(line, tag, names, has_names) for line, tag in pairs])

    for path in paths:
        sample, items = look_ahead(filter(_has_words, _items(path, settings, reading)), SAMPLE_ROWS)
        has_names = any(map(TAG.match, tags_in(sample)))
        yield from reading.sift(named, items)


def tags_in(items: Iterable[Tagged]) -> Iterator[str]:
    """All the items' tags. A text with spans has none."""
    return (tag for item in items if not isinstance(item, SpannedText) for tag in item.tags)


def _has_words(item: Tagged) -> bool:
    return bool(item.text.strip() if isinstance(item, SpannedText) else item.words)


def _items(path: Path, settings: TagSettings, reading: Reading) -> Iterator[Tagged]:
    def from_records(records: Iterable[Record]) -> Iterator[Tagged]:
        sample, records = look_ahead(records, SAMPLE_TEXTS)
        if column := spans_column(sample, settings.tag_column):
            return read_spans(records, column, settings, reading)
        return _from_records(records, settings, reading)

    if is_workbook(path):
        return _from_rows(sheet_rows(path, None, is_header), settings, reading)
    if is_parquet(path):
        return from_records(parquet_records(path))
    first, pieces = first_piece(path, reading)
    if first and is_json(path, first):
        return from_records(json_records(first, pieces, reading))
    start, pieces = look_ahead(pieces, SAMPLE_TEXTS)
    if first and is_csv_with_spans(start):
        return from_records(text_table(path, first, pieces, TableSettings(), reading, CSV_HEADER))
    sample, pieces = spy(pieces, SAMPLE_ROWS)
    if first and _is_csv(path, [line.text for line in sample if line.text.strip()]):
        return _from_rows(delimited_rows(path, whole_lines(pieces), reading, is_header, None), settings, reading)
    return read_conll(whole_lines(pieces), settings, reading)


def _is_csv(path: Path, start: Sequence[str]) -> bool:
    """Whether a file with these first lines is CSV. CoNLL's columns are sometimes saved under that name."""
    delimited = sum("\t" not in text and bool(re.search("[,;]", text)) for text in start)
    is_named_so = suffix(path) == ".csv" and delimited > len(start) / 2
    return is_named_so or ("\t" not in start[0] and is_header(re.split("[,;]", start[0])))


def _names_sentences(names: Iterable[str]) -> bool:
    return any(SENTENCE_NAME.fullmatch(key) and key.startswith("sent") for key in map(name_key, names))


def _from_rows(rows: Iterable[Row], settings: TagSettings, reading: Reading) -> Iterator[TaggedSentence]:
    """The sentences of a table that has a row for each word, which is read as CoNLL's columns are."""
    sample, rows = spy(rows, SAMPLE_ROWS)
    place = next((place for place, row in enumerate(sample) if is_header(row.cells)), 0)  # It may have a title.
    rows = itertools.islice(rows, place, None)
    if sample and _names_sentences(sample[place].cells):  # Then an empty row ends none.
        rows = (row for row in rows if row.filled)
    lines = (row.line._replace(text="\t".join(" ".join(cell.split()) for cell in row.cells)) for row in rows)
    return read_conll(lines, settings, reading)


def _from_records(records: Iterable[Record], settings: TagSettings, reading: Reading) -> Iterator[Tagged]:
    """The sentences of records that each have lists of words and tags, or else one word and its sentence's id."""
    sample, records = spy(records)
    fields = sample[0].fields if sample else {}
    has_lists = any(isinstance(value, list) for value in fields.values())
    if _names_sentences(fields) and is_header(list(fields)) and not has_lists:
        cells = ((found.line, [found.fields.get(name) for name in fields]) for found in records)
        rows = (Row(line, ["" if value is None else str(value) for value in values]) for line, values in cells)
        return _from_rows(itertools.chain([Row(sample[0].line, list(fields))], rows), settings, reading)
    return reading.sift(lambda record: _from_lists(record, settings, reading), records)


def _named(line: Line, tag: str, names: Sequence[str], among_names: bool) -> str:
    """The tag, or the name that it stands for if it is a number. `among_names` says that other tags are like B-PER."""
    tag = tag.strip()
    if not tag:
        raise line.error("a word has an empty tag.")
    if not tag.isdecimal():
        return tag
    if tag == "0" and among_names and not names:
        return "O"
    if len(tag) > 9 or int(tag) >= len(names):
        raise line.error(
            f"the tag {tag[:40]} is a number without a name. Give all in order, as in --tag-names O,B-PER,I-PER."
        )
    return names[int(tag)].strip()


def _from_lists(record: Record, settings: TagSettings, reading: Reading) -> TaggedSentence | WrittenSentence:
    def listed(given: str | None, usual: Sequence[str], flag: str) -> tuple[str | None, list[str]]:
        present = [name for name in usual if find_name(name, record.fields)]
        name, *others = [given] if given else present or usual[:1]
        if others:
            reading.warn("tags", f"{name!r} is read, and not {others[0]!r}. {flag} names another.")
        values = record.get(name, f"{flag} names another.")
        if not isinstance(values, list) or not all(type(value) in (str, int) for value in values):
            raise record.line.error(f"{name!r} must be a list of strings.")
        return find_name(name, record.fields), [str(value) for value in values]

    word_column, words = listed(settings.word_column, _WORDS, "--word-column")
    tag_column, tags = listed(settings.tag_column, _TAGS, "--tag-column")
    if len(words) != len(tags):
        raise record.line.error(f"{len(words)} words, but {len(tags)} tags.")
    tell_columns(reading, {"words": word_column, "tags": tag_column}, record.fields)
    sentence = TaggedSentence([record.line] * len(words), words, tags)
    text = record.fields.get("text")
    return WrittenSentence(*sentence, text) if isinstance(text, str) and _spells(text, words) else sentence


def _spells(text: str, words: Iterable[str]) -> bool:
    """Whether the text has these words in order, and nothing else but spaces."""
    end = 0
    for word in words:
        start = text.find(word, end)
        if start < 0 or text[end:start].strip():
            return False
        end = start + len(word)
    return not text[end:].strip()
