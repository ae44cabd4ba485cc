"""A folder for each class, in which each file is one text."""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tfbert import limits
from tfbert.errors import UserError
from tfbert.formats.base import Format, Source
from tfbert.formats.fasttext import FASTTEXT
from tfbert.readers.lines import Line, is_binary_table, read_pieces, suffix, whole_text
from tfbert.readers.records import SAMPLE_RECORDS, Record
from tfbert.storage.paths import name_files

_UNLABELLED = re.compile("unsup(ervised)?|unlabell?ed", re.IGNORECASE)  # IMDB has such a folder.


def _root_and_texts(paths: Sequence[Path]) -> tuple[Path, list[Path]]:
    """The folder that holds all the files, and those of them that lie in folders below it."""
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    return root, [path for path in paths if path.absolute().parent != root]


def _recognises(source: Source) -> bool:
    """Whether the first file in a folder is named as texts are, and is no table."""
    _, texts = _root_and_texts(source.paths)
    if source.given or not texts or suffix(texts[0]) not in (".txt", ".md", ".eml", "") or is_binary_table(texts[0]):
        return False
    first = dataclasses.replace(source, paths=texts, reading=source.reading.quiet())
    rows = [re.split("[\t;,|]", line.text) for line in first.start[:SAMPLE_RECORDS] if line.text.strip()]
    is_grid = len(rows) > 2 and len({len(row) for row in rows}) == 1 and len(rows[0]) > 1
    return not (first.is_json or FASTTEXT.recognises(first) or is_grid or any(map(source.header.is_known, rows)))


def _read(source: Source) -> Iterator[Record]:
    reading = source.reading
    root, texts = _root_and_texts(source.paths)
    if deep := [path for path in texts if path.absolute().parent.parent != root]:
        raise UserError(f"{deep[0]} lies several folders below {root}. Give the folder that holds one for each class.")
    texts = [path for path in texts if not _UNLABELLED.fullmatch(path.parent.name)]
    if loose := sorted(set(source.paths).difference(texts)):
        reading.warn("loose", f"Left out, as it is in no class's folder: {name_files(loose)}.")
        reading.left_out["in no class's folder"] += len(loose)
    reading.tell("folders", f"Each file in {root} is read as one text, and its folder as its label.")
    for path in texts:
        text = whole_text(read_pieces(path, reading), limits.RECORD_CHARACTERS).strip()
        yield Record(Line(str(path), 1, ""), {"text": text, "label": path.absolute().parent.name}, is_row=True)


FOLDERS = Format("folders", ("classify",), _recognises, _read, takes_all_files=True)
