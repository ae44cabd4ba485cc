"""Which of a CoNLL file's columns hold the words, the tags and the sentences' ids."""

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


class TagColumns(NamedTuple):
    width: int
    word: int
    tag: int
    ids: list[int]  # A sentence ends where one of them changes.
    tabbed: bool
    prefixed: bool  # The tags are such as B-PER.


def is_header(cells: Sequence[str]) -> bool:
    """It names the words, and the tags or the sentences."""
    names = [name_key(cell[:100]).strip('"') for cell in cells]
    has_words, has_tags, has_ids = (any(map(name.fullmatch, names)) for name in (_WORD_NAME, _TAG_NAME, SENTENCE_NAME))
    return has_words and (has_tags or has_ids)


def split_cells(line: Line, width: int = 0) -> list[str]:
    """Tabs in a row count as one, unless the file's `width` shows that cells are blank."""
    text = line.text.strip(" \t")
    cells = re.split("\t+" if "\t" in text else " +", text, maxsplit=limits.COLUMNS)
    if len(cells) < width and line.text.count("\t") == width - 1:
        cells = line.text.split("\t")
    elif len(cells) == width - 1 == 1 and line.text.startswith(" ") and TAG.match(text):
        cells = ["", text]
    return [cell.strip(" ") for cell in cells]


def find_columns(
    header: Line | None, sample: Sequence[Line], has_breaks: bool, settings: TagSettings, reading: Reading
) -> TagColumns:
    first, names = sample[0], [name.strip('"') for name in split_cells(header)] if header else []
    width = max(statistics.mode(len(split_cells(line)) for line in sample), 2)
    if header and header.text.count("\t") == statistics.mode(line.text.count("\t") for line in sample) >= width:
        width = max(width, len(names))  # Most rows have a blank cell.
    names = [""] * (width - len(names)) + names if 0 < len(names) <= width else [""] * width
    rows = [cells for cells in (split_cells(line, width) for line in sample) if len(cells) == width]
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
    return TagColumns(width, word, tag, ids, "\t" in first.text, all(map(TAG.match, columns[tag])))


def _holds_ids(cells: Sequence[str]) -> bool:
    """Each value comes in one run, and the runs are several words long."""
    runs = [cell for cell, _ in itertools.groupby(cells)]
    return 1 < len(runs) == len(set(runs)) <= len(cells) / 2


def _word_column(first: Line, names: Sequence[str], columns: Cells) -> int:
    """The one that the header names, or else the first, unless that plainly holds something else."""
    named = [index for index, name in enumerate(names) if _WORD_NAME.fullmatch(name)]
    word = min(named, key=lambda index: names[index].lower() == "text", default=0)  # That may be the sentence's.
    cells, remedy = columns[word], "not words. Give --word-column and --tag-column."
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
    """The one that holds entities, or else the usual one: as named, or the last, if none has more."""
    named = [index for index in columns if _TAG_NAME.fullmatch(name_key(names[index]))]
    if (usual := max(named or columns, default=None)) is None:
        raise first.refusal("there is no column for the tags.")
    if settings.tag_names and all(map(str.isdecimal, columns[usual])):
        return usual
    tagged = {index: len(cells) - cells.count("O") for index, cells in columns.items() if _holds_tags(cells)}
    tagged = {index: count for index, count in tagged.items() if count or index == usual}
    entities = [index for index in tagged if not any(map(_CHUNK.fullmatch, columns[index]))]
    if not (could := entities or list(tagged)) or could == [usual]:
        return usual
    numbers = " and ".join(str(index + 1) for index in could)
    if could[1:] and tagged.get(usual, 0) < max(tagged[index] for index in could):
        raise first.refusal(f"columns {numbers} could each be the tags. Give --tag-column with one of them.")
    chosen = usual if usual in could else could[0]
    doubt = f"of the columns {numbers} that hold tags" if could[1:] else f"not {usual + 1}"
    reading.warn(
        "tags", f"{first.source} is read with its tags in column {chosen + 1}, {doubt}. --tag-column names another."
    )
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
    lines: Sequence[Line]  # Where each word stands.
    words: Sequence[str]
    tags: Sequence[str]


def read_conll(lines: Iterable[Line], settings: TagSettings, reading: Reading) -> Iterator[TaggedSentence]:
    lines = (line._replace(text="") if line.text.startswith("-DOCSTART-") else line for line in lines)
    lines = (line for line in lines if not (_REMARK.match(line.text) or _CONLLU_SPAN.match(line.text)))
    sample, lines = spy(itertools.dropwhile(_is_blank, lines), _SAMPLE_LINES)
    filled = [line for line in sample if not _is_blank(line)]
    plain = [line for line in filled if not _MARKED.match(line.text)]
    header = next((line for line in filled[:1] + plain[:1] if is_header(split_cells(line))), None)
    if not (plain := [line for line in plain if line is not header] or [line for line in filled if line is not header]):
        return
    has_breaks = any(map(_is_blank, sample[sample.index(plain[0]) : sample.index(plain[-1])]))
    columns = find_columns(header, plain, has_breaks, settings, reading)

    def word_and_tag(line: Line) -> tuple[str, str]:
        line.sound_text()
        if len(cells := split_cells(line, columns.width)) != columns.width:
            raise line.error(f"{len(cells)} columns, where a word and its tag need {columns.width} in this file.")
        word, tag = cells[columns.word], cells[columns.tag]
        # pandas quotes a word that holds a quote, and R quotes every cell.
        return (_unquoted(word), _unquoted(tag)) if _QUOTED.fullmatch(tag) or '""' in word[1:-1] else (word, tag)

    def sentence(group: list[Line]) -> TaggedSentence:
        if len(group) > _LONG_SENTENCE:
            reading.warn(
                "long", f"{group[0].where}: {len(group):,} words are read as one sentence, up to a blank line."
            )
        words, tags = zip(*map(word_and_tag, group), strict=True)
        return TaggedSentence(group, list(words), list(tags))

    yield from reading.sift(sentence, _groups((line for line in lines if line is not header), columns))


def _groups(lines: Iterable[Line], columns: TagColumns) -> Iterator[list[Line]]:
    ids: list[str] = []

    def sentence_of(line: Line) -> list[str] | None:
        """An id may stand beside a sentence's first word alone."""
        nonlocal ids
        if columns.ids and len(cells := split_cells(line, columns.width)) == columns.width:
            ids = found if any(found := [cells[index] for index in columns.ids]) else ids
        return None if _is_blank(line) else ids

    for key, group in itertools.groupby(lines, sentence_of):
        words = itertools.dropwhile(lambda line: _is_comment(line, columns), group)
        kept = [] if key is None else take(limits.SENTENCE_WORDS + 1, words)
        if len(kept) > limits.SENTENCE_WORDS:
            limit = f"the limit of {limits.SENTENCE_WORDS:,} words"
            raise kept[0].refusal(f"this sentence is longer than {limit}. Put a blank line between sentences.")
        if kept:
            yield kept


def _is_comment(line: Line, columns: TagColumns) -> bool:
    """Above a sentence. The word "#" has a tag beside it, and stands in the words' column."""
    if columns.tabbed and "\t" not in line.text:
        return line.text.startswith("#")
    if not _MARKED.match(line.text):
        return False
    if len(cells := split_cells(line, columns.width)) != columns.width or (columns.word > 0 and columns.tag > 0):
        return True
    return not TAG.match(tag := cells[columns.tag]) and (columns.prefixed or (" " in cells[0] and " " in tag))


def _is_blank(line: Line) -> bool:
    return not line.text.strip(" \t")


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell
