"""BEIR's layout: corpus.jsonl, queries.jsonl, and in qrels/ a table for each split that says what answers what."""

import collections
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from more_itertools import always_iterable

from tfbert.config import TableSettings
from tfbert.errors import UserError
from tfbert.readers.labels import Numbers, one_label
from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record, find_name
from tfbert.readers.tables import header_with, read_table
from tfbert.storage.paths import Files, fetch_folder_with, find_files

_JUDGEMENT = ("query-id", "corpus-id", "score")
_ROLES = {"corpus": "document", "queries": "query"}


class Text(NamedTuple):
    """A query or a document."""

    line: Line
    id: str
    text: str  # With its title.
    untitled: str


class Beir(NamedTuple):
    """The three files of one split of a BEIR data set."""

    qrels: Path
    queries: Path
    corpus: Path

    @classmethod
    def of(cls, path: Path) -> "Beir | None":
        """The data set whose table of judgements this is, or None if it is none."""
        if path.absolute().parent.name != "qrels":
            return None
        folder = path.absolute().parent.parent
        return cls(path, _only_file(folder, "queries"), _only_file(folder, "corpus"))

    def judgements(self, reading: Reading) -> dict[str, dict[str, float]]:
        """For each query's id, the ids of its relevant documents with their grades."""
        number = Numbers(has_commas=False)

        def judgement(record: Record) -> tuple[str, str, float]:
            query, document, grade = (one_label(record.get(name), record.line, name) for name in _JUDGEMENT)
            return query, document, number(record.line, grade)

        found = collections.defaultdict[str, dict[str, float]](dict)
        for query, document, grade in reading.sift(judgement, _records(self.qrels, _JUDGEMENT, reading)):
            if grade > 0:
                found[query][document] = grade
        if not found:
            raise UserError(f"{self.qrels} calls no document relevant.")
        return dict(found)

    def judged_queries(self, judgements: dict[str, dict[str, float]], reading: Reading) -> list[Text]:
        """The queries that have judgements, in their file's order."""
        texts = {query.id: query for query in read_texts(self.queries, reading) if query.id in judgements}
        if missing := [name for name in judgements if name not in texts]:
            raise UserError(f"{self.queries} lacks {len(missing):,} queries of {self.qrels}, such as {missing[0]!r}.")
        return list(texts.values())


def find_with_splits(patterns: Files, split: str) -> list[Path]:
    """As `find_files`, but a BEIR folder stands for the judgements of that split."""

    def chosen(pattern: str | Path) -> str | Path:
        pattern = fetch_folder_with("qrels", pattern)
        qrels = Path(os.path.expanduser(pattern)) / "qrels"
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


def is_beir(pattern: str) -> bool:
    """Whether the pattern names a BEIR folder, or a table of its judgements."""
    path = Path(fetch_folder_with("qrels", pattern)).expanduser().absolute()
    return (path / "qrels").is_dir() or path.parent.name == "qrels"


def read_texts(path: Path, reading: Reading) -> Iterator[Text]:
    """The queries or the documents of one of BEIR's files."""

    def text(record: Record) -> Text:
        column = "_id" if "_id" in record.fields else "id"
        text_id = one_label(record.get(column), record.line, column)
        return Text(record.line, text_id, titled_text(record), record.text("text"))

    return reading.sift(text, _records(path, ("text",), reading))


def title_column(record: Record) -> str | None:
    return "title" if "title" in record.fields else find_name("title", record.fields)


def titled_text(record: Record) -> str:
    """A record's text, after its title if it has one."""
    column = title_column(record)
    title = record.text(column) if column and record.fields[column] else ""
    return f"{title} {record.text('text')}".strip()


def role_in_file(name: str) -> str | None:
    """Whether a file's texts are a "query" or a "document" each, if it is named as BEIR's are."""
    return _ROLES.get(os.path.basename(name).partition(".")[0])


def _records(path: Path, names: tuple[str, ...], reading: Reading) -> Iterator[Record]:
    return read_table(path, TableSettings(), reading, header_with(names))


def _only_file(folder: Path, stem: str) -> Path:
    found = sorted(path for path in folder.glob(f"{stem}.*") if path.is_file())
    if len(found) != 1:
        has = " and ".join(path.name for path in found) or "none"
        raise UserError(f"{folder} must have one {stem}.jsonl beside qrels/, and has {has}.")
    return found[0]
