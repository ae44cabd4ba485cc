"""Universal Dependencies' CoNLL-U: ten fixed columns between tabs, of which FORM is the word and UPOS its tag.

A line whose ID is a range, such as 1-2, joins the words that follow, and one with a decimal stands for no word. MISC
holds pairs such as NER=B-PER, whose names --tag-column takes too.
"""

import itertools
import re
from collections.abc import Iterator

from tfbert.formats.base import Format, Source
from tfbert.formats.conll import TAG, TaggedSentence, bounded
from tfbert.readers.lines import Line

_COLUMNS = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")
_NO_WORD = re.compile(r"#|\d+[-.]\d+\t")
_ENTITY = re.compile(r"(?:^|\|)(\w+)=B-")


def _recognises(source: Source) -> bool:
    """A file with a column of entities has a layout of its own, and is plain CoNLL."""
    rows = [line.text.split("\t") for line in source.start if line.text.strip() and not _NO_WORD.match(line.text)]
    fitting = [cells for cells in rows if len(cells) == len(_COLUMNS) and cells[0].isdecimal()]
    has_entities = any(TAG.match(cell) and cell != "O" for cells in fitting for cell in cells[5:])
    is_new = source.reading.rules.reads_by_format
    return is_new and 2 * len(fitting) > len(rows) and not has_entities


def _read(source: Source) -> Iterator[TaggedSentence]:
    word = _name(source.settings.word_column or "FORM")
    tag = _name(source.settings.tag_column or "UPOS")
    source.reading.tell("columns", f"Columns: word {word!r}, tag {tag!r}.")

    def cell(line: Line, name: str) -> str:
        cells = line.sound_text().split("\t")
        if len(cells) != len(_COLUMNS):
            raise line.error(f"{len(cells)} columns, where CoNLL-U has {len(_COLUMNS)}.")
        entity = _ENTITY.search(cells[-1])
        if entity and not source.settings.tag_column:
            raise line.refusal(f"MISC holds entities. Give --tag-column {entity[1]} for them, or --tag-column UPOS.")
        if name in _COLUMNS:
            return cells[_COLUMNS.index(name)]
        pairs = (pair.partition("=") for pair in cells[-1].split("|"))
        return next((value for key, _, value in pairs if key.upper() == name), "O")

    def sentence(lines: list[Line]) -> TaggedSentence:
        return TaggedSentence(lines, [cell(line, word) for line in lines], [cell(line, tag) for line in lines])

    lines = (line for line in source.lines() if not _NO_WORD.match(line.text))
    groups = itertools.groupby(lines, lambda line: bool(line.text.strip()))
    return source.reading.sift(sentence, (bounded(group) for is_filled, group in groups if is_filled))


def _name(column: str) -> str:
    return _COLUMNS[int(column) - 1] if column.isdecimal() and 1 <= int(column) <= len(_COLUMNS) else column.upper()


CONLLU = Format("conllu", ("tag",), _recognises, _read)
