"""BEIR's layout: corpus.jsonl, queries.jsonl, and in qrels/ a table for each split that says what answers what.

BEIR's own tables have a header: `query-id`, `corpus-id` and `score`. TREC's have none, and a column between the two
ids that means nothing. A grade above 0 makes a document relevant. MS MARCO has no folder of tables, but
collection.tsv beside files such as qrels.dev.tsv and queries.dev.tsv.
"""

import collections
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from more_itertools import always_iterable

from tfbert.config import TableSettings
from tfbert.errors import UserError
from tfbert.formats.base import Format, Source
from tfbert.readers.cells import Numbers, one_label
from tfbert.readers.lines import Line, is_binary_table, read_lines
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record, titled_text
from tfbert.readers.tables import Header, header_with, read_table
from tfbert.storage.paths import Files, fetch_folder_with, find_files

_JUDGEMENT = ("query-id", "corpus-id", "score")
_TREC_LINE = re.compile(r"\s*(\S+?)[\s,;]+Q?\d+[\s,;]+(\S+)[\s,;]+(-?[\d.]+)\s*")
_ROLES = {"corpus": "document", "queries": "query"}


class Text(NamedTuple):
    """A query or a document."""

    line: Line
    id: str
    text: str  # With its title.


class Beir(NamedTuple):
    """The three files of one split of a BEIR data set."""

    qrels: Path
    queries: Path
    corpus: Path

    @classmethod
    def of(cls, path: Path) -> "Beir | None":
        """The data set whose table of judgements this is, or None if it is none."""
        folder = path.absolute().parent
        if folder.name == "qrels":
            return cls(path, _only_file(folder.parent, "queries"), _only_file(folder.parent, "corpus"))
        if not path.name.startswith("qrels.") or not _loose_judgements(folder):
            return None
        own = folder / path.name.replace("qrels", "queries", 1)
        return cls(path, own if own.is_file() else _only_file(folder, "queries"), _only_file(folder, "collection"))

    def judgements(self, reading: Reading) -> dict[str, dict[str, float]]:
        """For each query's id, the ids of its relevant documents with their grades. A query may have none."""
        number = Numbers(has_commas=False)

        def judgement(record: Record) -> tuple[str, str, float]:
            query, document, grade = (one_label(record.get(name), record.line, name) for name in _JUDGEMENT)
            return query, document, number(record.line, grade)

        found = collections.defaultdict[str, dict[str, float]](dict)
        for query, document, grade in reading.sift(judgement, _judgement_records(self.qrels, reading)):
            found[query][document] = grade
            if grade <= 0:
                del found[query][document]
        if not any(found.values()):
            raise UserError(f"{self.qrels} calls no document relevant.")
        return dict(found)

    def judged_queries(self, judgements: dict[str, dict[str, float]], reading: Reading) -> list[Text]:
        """The queries that have judgements, in their file's order."""
        texts = {query.id: query for query in read_texts(self.queries, reading) if query.id in judgements}
        if missing := [name for name, grades in judgements.items() if grades and name not in texts]:
            raise UserError(f"{self.queries} lacks {len(missing):,} queries of {self.qrels}, such as {missing[0]!r}.")
        return list(texts.values())


def find_with_splits(patterns: Files, split: str) -> list[Path]:
    """As `find_files`, but a BEIR folder stands for the judgements of that split."""

    def chosen(pattern: str | Path) -> str | Path:
        pattern = fetch_folder_with("qrels", pattern)
        qrels = Path(os.path.expanduser(pattern)) / "qrels"
        if loose := _loose_judgements(qrels.parent):
            found = [path for path in loose if path.name.startswith(f"qrels.{split}.") or path.stem == "qrels"]
            if len(found) != 1:
                raise UserError(f"Name one of the tables of judgements in {pattern}, such as {loose[0]}.")
            return found[0]
        if not qrels.is_dir():
            judged = [path for path in find_files(pattern) if path.absolute().parent.name == "qrels"]
            if len(judged) > 1:
                raise UserError(
                    f"{pattern} holds {judged[0]} and {judged[1]}. Name one, or the folder that holds qrels/."
                )
            return pattern
        found = sorted(qrels.glob(f"{split}.*"))
        if not found:
            raise UserError(f"{qrels} has no {split}.tsv. Name one of its files in place of {pattern}.")
        return found[0]

    return find_files([chosen(pattern) for pattern in always_iterable(patterns)])


def find_corpus(patterns: Files) -> list[Path]:
    """As `find_files`, but a BEIR folder stands for its corpus."""
    paths = (Path(os.path.expanduser(fetch_folder_with("qrels", pattern))) for pattern in always_iterable(patterns))
    return find_files([_only_file(path, "corpus") if (path / "qrels").is_dir() else path for path in paths])


def corpus_around(pair_files: Sequence[Path], patterns: Files) -> list[Path]:
    """The files of the documents that may be negatives: those of any BEIR folder among the pairs, and of --corpus."""
    of_beir = [beir.corpus for beir in map(Beir.of, pair_files) if beir]
    return list(dict.fromkeys([*of_beir, *find_corpus(patterns)]))


def is_beir(pattern: str) -> bool:
    """Whether the pattern names a BEIR folder, or a table of its judgements."""
    path = Path(fetch_folder_with("qrels", pattern)).expanduser().absolute()
    is_loose = bool(_loose_judgements(path)) or path in _loose_judgements(path.parent)
    return (path / "qrels").is_dir() or path.parent.name == "qrels" or is_loose


def read_texts(path: Path, reading: Reading) -> Iterator[Text]:
    """The queries or the documents of one of BEIR's files."""

    def text(record: Record) -> Text:
        column = "_id" if "_id" in record.fields else "id"
        text_id = one_label(record.get(column), record.line, column)
        return Text(record.line, text_id, titled_text(record))

    return reading.sift(text, _records(path, ("_id", "text"), reading))


def role_in_file(name: str) -> str | None:
    """Whether a file's texts are a "query" or a "document" each, if it is named as BEIR's are."""
    return _ROLES.get(os.path.basename(name).partition(".")[0])


def _records(path: Path, names: tuple[str, ...], reading: Reading) -> Iterator[Record]:
    """A table's records. One without a header has just these columns, as MS MARCO's have."""
    header = Header(header_with(names[-1:]).is_known, lambda cells: len(cells) != len(names))
    for record in read_table(path, TableSettings(), reading, header):
        is_unnamed = "1" in record.fields and len(record.fields) == len(names)
        yield record._replace(fields=dict(zip(names, record.fields.values(), strict=True))) if is_unnamed else record


def _is_trec(path: Path, reading: Reading) -> bool:
    lines = () if is_binary_table(path) else read_lines(path, reading.quiet())
    return bool(_TREC_LINE.fullmatch(next((line.text[:1000] for line in lines if line.text.strip()), "")))


def _judgement_records(path: Path, reading: Reading) -> Iterator[Record]:
    def record(line: Line) -> Record:
        found = _TREC_LINE.fullmatch(line.sound_text()[:1000])
        if not found:
            raise line.error("not one of TREC's judgements: a query's id, 0, a document's id and a grade.")
        return Record(line, dict(zip(_JUDGEMENT, found.groups(), strict=True)))

    if not _is_trec(path, reading):
        return _records(path, _JUDGEMENT, reading)
    return reading.sift(record, (line for line in read_lines(path, reading) if line.text.strip()))


def _loose_judgements(folder: Path) -> list[Path]:
    """The tables of judgements in a folder that is laid out as MS MARCO's."""
    return sorted(folder.glob("qrels.*")) if any(folder.glob("collection.*")) else []


def _only_file(folder: Path, stem: str) -> Path:
    found = sorted(path for path in folder.glob(f"{stem}.*") if path.is_file())
    if len(found) != 1:
        has = " and ".join(path.name for path in found) or "none"
        raise UserError(f"{folder} must have one {stem}.jsonl or {stem}.tsv, and has {has}.")
    return found[0]


def _read(source: Source) -> Iterator[Record]:
    """Each query with each of its relevant documents."""
    reading = source.reading
    beir = Beir.of(source.path)
    if not beir:
        raise UserError(f"{source.path} lies in no folder named qrels, as BEIR's and TREC's judgements must.")
    judgements = beir.judgements(reading)
    wanted = {name for grades in judgements.values() for name in grades}
    texts = {document.id: document.text for document in read_texts(beir.corpus, reading) if document.id in wanted}
    if missing := sorted(wanted - texts.keys()):
        reading.warn("missing", f"{beir.corpus} lacks {len(missing):,} relevant document(s), such as {missing[0]!r}.")
    for query in beir.judged_queries(judgements, reading):
        if not judgements[query.id]:
            source.left_out.add(query.line, "without a positive")
        for name in judgements[query.id]:
            if name in texts:
                yield Record(query.line, {"anchor": query.text, "positive": texts[name]})
            else:
                source.left_out.add(query.line, "with a document that the corpus lacks")


BEIR = Format("beir", ("embed",), lambda source: bool(Beir.of(source.path)), _read)
TREC = Format(
    "trec", ("embed",), lambda source: BEIR.recognises(source) and _is_trec(source.path, source.reading), _read
)
