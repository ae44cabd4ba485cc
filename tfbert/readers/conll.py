"""CoNLL's columns: a word on each line with its tag, and a blank line or a new id between sentences."""

import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from more_itertools import spy, take

from tfbert import limits
from tfbert.config import TagSettings
from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading
from tfbert.readers.records import find_name, name_key, tell_columns

TAG = re.compile(r"O$|[BIESLUM][-_].")
SENTENCE_NAME = re.compile(r"(sentence|sent|doc|document)(id|idx|index|#|no|num|number)|sentence")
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


def is_header(cells: Sequence[str]) -> bool:
    """Whether a row names the words' column, and that of the tags or of the sentences."""
    names = [name_key(cell[:100]).strip('"') for cell in cells]
    has_words, has_tags, has_ids = (any(map(name.fullmatch, names)) for name in (_WORD_NAME, _TAG_NAME, SENTENCE_NAME))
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
    ids = [index for index, name in enumerate(names) if SENTENCE_NAME.fullmatch(name_key(name))]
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
_QUOTED = re.compile(r'"(?:[^"]|"")++"')


class TaggedSentence(NamedTuple):
    """A sentence's words, each with its tag."""

    lines: Sequence[Line]  # Where each word stands.
    words: Sequence[str]
    tags: Sequence[str]


def read_conll(lines: Iterable[Line], settings: TagSettings, reading: Reading) -> Iterator[TaggedSentence]:
    """The sentences of these lines. The first few thousand show which columns hold the words and the tags."""
    lines = (line._replace(text="") if line.text.startswith("-DOCSTART-") else line for line in lines)
    lines = (line for line in lines if not (_REMARK.match(line.text) or _CONLLU_SPAN.match(line.text)))
    sample, lines = spy(itertools.dropwhile(_is_blank, lines), _SAMPLE_LINES)
    filled = [line for line in sample if not _is_blank(line)]
    plain = [line for line in filled if not _MARKED.match(line.text)]
    header = next((line for line in filled[:1] + plain[:1] if is_header(_split_cells(line))), None)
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
        kept = [] if key is None else take(limits.SENTENCE_WORDS + 1, words)
        if len(kept) > limits.SENTENCE_WORDS:
            limit = f"the limit of {limits.SENTENCE_WORDS:,} words"
            raise kept[0].refusal(f"this sentence is longer than {limit}. Put a blank line between sentences.")
        if kept:
            yield kept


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
