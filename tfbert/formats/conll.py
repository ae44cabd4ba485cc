"""CoNLL's columns: a word on each line or row with its tag, and a blank line or a new id between sentences.

The columns have no fixed order, so a header or else their content tells which is which.
"""

import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from more_itertools import spy, take

from tfbert import limits
from tfbert.config import TagSettings
from tfbert.formats.base import Format, Source
from tfbert.readers.delimited import SAMPLE_ROWS, Row, delimited_rows
from tfbert.readers.lines import Line, is_parquet, is_workbook, suffix
from tfbert.readers.reading import Reading
from tfbert.readers.records import find_name, name_key, tell_columns
from tfbert.readers.tables import sheet_rows

TAG = re.compile(r"O$|[BIESLUM][-_].")
_SENTENCE_NAME = re.compile(r"(sentence|sent|doc|document)(id|idx|index|#|no|num|number)|sentence")
_WORD_NAME = re.compile("(word|token|form|text)s?", re.IGNORECASE)
_TAG_NAME = re.compile("(tag|label|ner|nertag)s?")
_CHUNK = re.compile(r"[BIES]-(NP|VP|PP)")
Cells = Sequence[Sequence[str]]  # By column.


class _Columns(NamedTuple):
    """Which of a file's columns, counted from 0, hold the words, the tags and the sentences' ids."""

    width: int
    word: int
    tag: int
    ids: list[int]  # A sentence ends where one of them changes.
    tabbed: bool
    prefixed: bool  # The tags are such as B-PER.


def _is_header(cells: Sequence[str]) -> bool:
    """Whether a row names the words' column, and that of the tags or of the sentences."""
    names = [name_key(cell[:100]).strip('"') for cell in cells]
    has_words, has_tags, has_ids = (any(map(name.fullmatch, names)) for name in (_WORD_NAME, _TAG_NAME, _SENTENCE_NAME))
    return has_words and (has_tags or has_ids)


def _split_cells(line: Line, width: int = 0) -> list[str]:
    """A line's cells. Tabs in a row count as one, unless the file's `width` shows that cells are blank."""
    text = line.text.strip(" \t")
    cells = re.split("\t+" if "\t" in text else " +", text, maxsplit=limits.COLUMNS)
    if len(cells) < width and line.text.count("\t") == width - 1:
        cells = line.text.split("\t")
    elif len(cells) == width - 1 == 1 and line.text.startswith(" ") and TAG.match(text):
        cells = ["", text]
    return [cell.strip(" ") for cell in cells]


def _find_columns(
    header: Line | None, sample: Sequence[Line], has_breaks: bool, settings: TagSettings, reading: Reading
) -> _Columns:
    first = sample[0]
    names = [name.strip('"') for name in _split_cells(header)] if header else []
    width = max(statistics.mode(len(_split_cells(line)) for line in sample), 2)
    if header and header.text.count("\t") == statistics.mode(line.text.count("\t") for line in sample) >= width:
        width = max(width, len(names))  # Most rows have a blank cell.
    names = [""] * (width - len(names)) + names if 0 < len(names) <= width else [""] * width
    rows = [cells for cells in (_split_cells(line, width) for line in sample) if len(cells) == width]
    columns = [[cells[index].strip('"') for cells in rows] for index in range(width)]

    def given(column: str) -> int:
        if name := find_name(column, names):
            return names.index(name)
        if not column.isdecimal() or not 1 <= int(column) <= width:
            raise first.refusal(f"no column {column!r}: these columns have the numbers 1 to {width}.")
        return int(column) - 1

    word = given(settings.word_column) if settings.word_column else _word_column(first, names, columns)
    ids = [index for index, name in enumerate(names) if _SENTENCE_NAME.fullmatch(name_key(name))]
    if not (ids or has_breaks) and width > 2:
        ids = [index for index, cells in enumerate(columns) if _holds_ids(cells) and not _holds_tags(cells)][:1]
    others = {index: cells for index, cells in enumerate(columns) if index not in (word, *ids)}
    tag = given(settings.tag_column) if settings.tag_column else _tag_column(first, names, others, settings, reading)
    ids = [index for index in ids if index not in (word, tag)]
    shown = [name or str(number) for number, name in enumerate(names, 1)]
    tell_columns(reading, {"word": shown[word], "tag": shown[tag], "sentence": shown[ids[-1]] if ids else None}, shown)
    return _Columns(width, word, tag, ids, "\t" in first.text, all(map(TAG.match, columns[tag])))


def _holds_ids(cells: Sequence[str]) -> bool:
    """Whether each value comes in one run, and the runs are several words long."""
    runs = [cell for cell, _ in itertools.groupby(cells)]
    return 1 < len(runs) == len(set(runs)) <= len(cells) / 2


def _word_column(first: Line, names: Sequence[str], columns: Cells) -> int:
    """The column that the header names for words, or else the first. One that holds no words is refused."""
    named = [index for index, name in enumerate(names) if _WORD_NAME.fullmatch(name)]
    word = min(named, key=lambda index: names[index].lower() == "text", default=0)  # That may be the sentence's.
    cells = columns[word]
    remedy = "not words. Give --word-column and --tag-column."
    are_numbers = sum(map(str.isdecimal, cells)) > 0.9 * len(cells)
    are_ids = _holds_ids(cells) and all(cell[-1:].isdecimal() for cell in cells)
    if len(columns) > 2 and (are_numbers or are_ids):
        raise first.refusal(f"column {word + 1} holds numbers or ids, {remedy}")
    if _holds_prefixes(cells):
        raise first.refusal(f"column {word + 1} holds tags, {remedy}")
    if sum(cell.count(" ") > 3 for cell in cells) > len(cells) / 2:
        raise first.refusal(f"column {word + 1} holds sentences, and tagging needs a line for each word.")
    return word


def _tag_column(
    first: Line, names: Sequence[str], columns: dict[int, list[str]], settings: TagSettings, reading: Reading
) -> int:
    """The column that holds entities, or else the usual one: that which the header names for tags, or the last."""
    if not columns:
        raise first.refusal("there is no column for the tags.")
    named = [index for index in columns if _TAG_NAME.fullmatch(name_key(names[index]))]
    usual = max(named or columns)
    if settings.tag_names and all(map(str.isdecimal, columns[usual])):
        return usual
    tagged = {index: len(cells) - cells.count("O") for index, cells in columns.items() if _holds_tags(cells)}
    tagged = {index: count for index, count in tagged.items() if count or index == usual}
    entities = [index for index in tagged if not any(map(_CHUNK.fullmatch, columns[index]))]
    candidates = entities or list(tagged)
    if candidates in ([], [usual]):
        return usual
    numbers = " and ".join(str(index + 1) for index in candidates)
    if len(candidates) > 1 and tagged.get(usual, 0) < max(tagged[index] for index in candidates):
        raise first.refusal(f"columns {numbers} could each be the tags. Give --tag-column with one of them.")
    chosen = usual if usual in candidates else candidates[0]
    doubt = f"of the columns {numbers} that hold tags" if len(candidates) > 1 else f"not {usual + 1}"
    message = f"{first.source} is read with its tags in column {chosen + 1}, {doubt}. --tag-column names another."
    reading.warn("tags", message)
    return chosen


def _holds_tags(cells: Sequence[str]) -> bool:
    capitals = [cell.upper() for cell in cells]
    return _holds_prefixes(capitals) or capitals.count("O") > 0.3 * len(cells)


def _holds_prefixes(cells: Sequence[str]) -> bool:
    tags = sum(bool(TAG.match(cell)) for cell in cells)
    return tags > max(cells.count("O"), 0.9 * len(cells))


_SAMPLE_LINES = 5000
_LONG_SENTENCE = 500
_REMARK = re.compile(r"# (\S+ = |newdoc|newpar)")
_MARKED = re.compile(r"#+(\s|\d*$)|#[^\t]* [^\t]*\t")  # As a comment may be, and a word such as #tag is not.
_CONLLU_SPAN = re.compile(r"\d+[-.]\d+(\t[^\t]*){9}$")  # Such as "del", which the lines of "de" and "el" follow.
_NESTED = re.compile(
    r"""["']start(_offset)?["']+:\ ?\d | \[[\[(]\d+,\ ?\d+,  # Spans.
    | ["']\]"?[,;|\t]"?\[  # Two lists.""",
    re.VERBOSE,
)
_QUOTED = re.compile(r'"(?:[^"]|"")++"')


class TaggedSentence(NamedTuple):
    """A sentence's words, each with its tag."""

    lines: Sequence[Line]  # Where each word stands.
    words: Sequence[str]
    tags: Sequence[str]


def _sentences(lines: Iterable[Line], settings: TagSettings, reading: Reading) -> Iterator[TaggedSentence]:
    """The sentences of these lines. The first few thousand show which columns hold the words and the tags."""
    lines = (line._replace(text="") if line.text.startswith("-DOCSTART-") else line for line in lines)
    lines = (line for line in lines if not (_REMARK.match(line.text) or _CONLLU_SPAN.match(line.text)))
    sample, lines = spy(itertools.dropwhile(_is_blank, lines), _SAMPLE_LINES)
    filled = [line for line in sample if not _is_blank(line)]
    plain = [line for line in filled if not _MARKED.match(line.text)]
    header = next((line for line in filled[:1] + plain[:1] if _is_header(_split_cells(line))), None)
    plain = [line for line in plain if line is not header] or [line for line in filled if line is not header]
    if not plain:
        return
    has_breaks = any(map(_is_blank, sample[sample.index(plain[0]) : sample.index(plain[-1])]))
    columns = _find_columns(header, plain, has_breaks, settings, reading)

    def word_and_tag(line: Line) -> tuple[str, str]:
        line.sound_text()
        cells = _split_cells(line, columns.width)
        if len(cells) != columns.width:
            raise line.error(f"{len(cells)} columns, where a word and its tag need {columns.width} in this file.")
        word = cells[columns.word]
        tag = cells[columns.tag]
        if _QUOTED.fullmatch(tag) or '""' in word[1:-1]:  # R quotes every cell, and pandas a word that holds a quote.
            return _unquoted(word), _unquoted(tag)
        return word, tag

    def sentence(group: list[Line]) -> TaggedSentence:
        if len(group) > _LONG_SENTENCE:
            reading.warn(
                "long", f"{group[0].where}: {len(group):,} words are read as one sentence, up to a blank line."
            )
        words, tags = zip(*map(word_and_tag, group), strict=True)
        return TaggedSentence(group, list(words), list(tags))

    yield from reading.sift(sentence, _groups((line for line in lines if line is not header), columns))


def _groups(lines: Iterable[Line], columns: _Columns) -> Iterator[list[Line]]:
    """Each sentence's lines, without the comments above it."""
    ids: list[str] = []

    def sentence_of(line: Line) -> list[str] | None:
        nonlocal ids
        cells = _split_cells(line, columns.width) if columns.ids else []
        # An id may stand beside a sentence's first word alone.
        if len(cells) == columns.width and any(cells[index] for index in columns.ids):
            ids = [cells[index] for index in columns.ids]
        return None if _is_blank(line) else ids

    for key, group in itertools.groupby(lines, sentence_of):
        words = itertools.dropwhile(lambda line: _is_comment(line, columns), group)
        kept = [] if key is None else bounded(words)
        if kept:
            yield kept


def bounded(words: Iterable[Line]) -> list[Line]:
    """The lines of one sentence, unless they are more than any sentence has."""
    kept = take(limits.SENTENCE_WORDS + 1, words)
    if len(kept) > limits.SENTENCE_WORDS:
        limit = f"the limit of {limits.SENTENCE_WORDS:,} words"
        raise kept[0].refusal(f"this sentence is longer than {limit}. Put a blank line between sentences.")
    return kept


def _is_comment(line: Line, columns: _Columns) -> bool:
    """Whether a line above a sentence is a comment. The word "#" is none: it has its column, and a tag beside it."""
    if columns.tabbed and "\t" not in line.text:
        return line.text.startswith("#")
    if not _MARKED.match(line.text):
        return False
    cells = _split_cells(line, columns.width)
    if len(cells) != columns.width or (columns.word > 0 and columns.tag > 0):
        return True
    tag = cells[columns.tag]
    return not TAG.match(tag) and (columns.prefixed or (" " in cells[0] and " " in tag))


def _is_blank(line: Line) -> bool:
    return not line.text.strip(" \t")


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def _recognises(source: Source) -> bool:
    """Whether the file has a row for each word, and not one for each text, with lists or spans in its cells."""
    if not (source.is_json or is_parquet(source.path)):
        return not any(_NESTED.search(line.text) for line in source.start if not _REMARK.match(line.text))
    fields = source.sample[0].fields if source.sample else {}
    has_lists = any(isinstance(value, list) for value in fields.values())
    return _names_sentences(fields) and _is_header(list(fields)) and not has_lists


def _read(source: Source) -> Iterator[TaggedSentence]:
    settings = source.settings
    if is_workbook(source.path):
        lines = _as_lines(sheet_rows(source.path, settings.sheet, _is_header))
    elif source.is_json or is_parquet(source.path):
        lines = _as_lines(_rows_of_records(source))
    elif _is_csv(source):
        lines = _as_lines(delimited_rows(source.path, source.lines(), source.reading, _is_header, None))
    else:
        lines = source.lines()
    return _sentences(lines, settings, source.reading)


def _is_csv(source: Source) -> bool:
    """Whether a file's first lines are CSV. CoNLL's columns are sometimes saved under that name."""
    start = [line.text for line in source.start[:SAMPLE_ROWS] if line.text.strip()]
    delimited = sum("\t" not in text and bool(re.search("[,;]", text)) for text in start)
    is_named_so = suffix(source.path) == ".csv" and delimited > len(start) / 2
    return is_named_so or any("\t" not in text and _is_header(re.split("[,;|]", text)) for text in start[:1])


def _names_sentences(names: Iterable[str]) -> bool:
    return any(_SENTENCE_NAME.fullmatch(key) and key.startswith("sent") for key in map(name_key, names))


def _rows_of_records(source: Source) -> Iterator[Row]:
    for first in source.sample[:1]:
        yield Row(first.line, list(first.fields))
        for record in source.records():
            values = map(record.fields.get, first.fields)
            yield Row(record.line, ["" if value is None else str(value) for value in values])


def _as_lines(rows: Iterable[Row]) -> Iterator[Line]:
    """A table's rows from its header on, with tabs between their cells."""
    sample, rows = spy(rows, SAMPLE_ROWS)
    place = next((place for place, row in enumerate(sample) if _is_header(row.cells)), 0)  # It may have a title.
    rows = itertools.islice(rows, place, None)
    if sample and _names_sentences(sample[place].cells):  # Then an empty row ends none.
        rows = (row for row in rows if row.filled)
    return (row.line._replace(text="\t".join(" ".join(cell.split()) for cell in row.cells)) for row in rows)


CONLL = Format("conll", ("tag",), _recognises, _read)
