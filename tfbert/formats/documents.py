"""Documents without queries, of which an embedding model makes its own pairs.

A title asks for its document's first passage. One sentence of each passage asks for the rest of it, which is the
inverse cloze task.
"""

import itertools
import re
import zlib
from collections.abc import Iterator

from tfbert.formats.base import Format, Source
from tfbert.readers.corpus import sentence_starts
from tfbert.readers.documents import IDS, TEXTS, Document, cut, is_text_file, read_documents
from tfbert.readers.records import Record, name_keys

_BESIDE_THE_TEXT = name_keys([*IDS, "title", "metadata", "source", "author", "date"])
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")
_PASSAGE_WORDS = 200
_FEWEST_SENTENCES = 3
_QUERY_WORDS = range(4, 60)
_LEFT_IN = 10  # One sentence in so many stays in its passage, so that the model also learns to match words.


def _recognises(source: Source) -> bool:
    if not source.makes_pairs or source.given:
        return False
    if is_text_file(source.path, source.reading, source.header.is_known, len(source.paths) > 1):
        return True
    others = name_keys(name for record in source.sample for name in record.fields) - _BESIDE_THE_TEXT
    return len(others) == 1 and others <= set(TEXTS) and not source.may_lack_labels


def _read(source: Source) -> Iterator[Record]:
    for document in read_documents(source.path, source.settings, source.reading, len(source.paths) > 1):
        pairs = list(_pairs(document))
        if not pairs:
            source.left_out.add(document.line, f"without a title or {_FEWEST_SENTENCES} sentences")
        name = document.title or document.text[:1000]
        for anchor, positive in pairs:
            yield Record(document.line, {"anchor": anchor, "positive": positive, "document": name})


def _pairs(document: Document) -> Iterator[tuple[str, str]]:
    starts = [word.start() for word in _WORD.finditer(document.text)]
    passages = [document.text[part].strip() for part in cut(document.text, starts, _PASSAGE_WORDS)]
    if document.title.strip() and starts:
        yield document.title, passages[0]
    for passage in passages:
        sentences = [slice(*edges) for edges in itertools.pairwise([0, *sentence_starts(passage), len(passage)])]
        fitting = [part for part in sentences if len(_WORD.findall(passage[part])) in _QUERY_WORDS]
        if fitting and len(sentences) >= _FEWEST_SENTENCES:
            lot, place = divmod(zlib.crc32(passage.encode(errors="replace")), len(fitting))
            asking = fitting[place]
            rest = passage[: asking.start] + passage[asking.stop :] if lot % _LEFT_IN else passage
            yield passage[asking].strip(), f"{document.title} {rest}".strip()


DOCUMENTS = Format("documents", ("embed",), _recognises, _read)
