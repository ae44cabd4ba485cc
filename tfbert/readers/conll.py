"""CoNLL's columns: a word a line with its tag, and a blank line or a new id between sentences."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from more_itertools import spy, take

from tfbert.config import TagSettings
from tfbert.readers import limits
from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading
from tfbert.readers.tag_columns import TAG, TagColumns, find_columns, is_header, split_cells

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
