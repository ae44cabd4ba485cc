"""BEIR's layout: corpus.jsonl, queries.jsonl, and in qrels/ a table for each split that says what answers what."""

import collections
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from more_itertools import always_iterable

from tfbert import urls
from tfbert.config import ReadingSettings, TableSettings
from tfbert.errors import UserError
from tfbert.readers.labels import Numbers, one_label
from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record, find_name, name_key
from tfbert.readers.tables import Header, read_table
from tfbert.storage import Bucket, on_disk
from tfbert.storage.paths import Files, find_files

_JUDGEMENT = ("query-id", "corpus-id", "score")
_ROLES = {"corpus": "document", "queries": "query"}


class Text(NamedTuple):
    line: Line
    id: str
    text: str  # With its title.
    untitled: str


class Beir(NamedTuple):
    qrels: Path
    queries: Path
    corpus: Path

    @classmethod
    def of(cls, path: Path) -> "Beir | None":
        """None unless the path is a table of judgements."""
        if path.absolute().parent.name != "qrels":
            return None
        folder = path.absolute().parent.parent
        return cls(path, _only_file(folder, "queries"), _only_file(folder, "corpus"))

    def judgements(self, reading: Reading) -> dict[str, dict[str, float]]:
        """For each query's id, the ids of its relevant documents with their grades."""
        number = Numbers(False, list)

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
        texts = {query.id: query for query in read_texts(self.queries, reading) if query.id in judgements}
        if missing := [name for name in judgements if name not in texts]:
            raise UserError(f"{self.queries} lacks {len(missing):,} queries of {self.qrels}, such as {missing[0]!r}.")
        return list(texts.values())


def find_with_splits(patterns: Files, split: str) -> list[Path]:
    """As `find_files`, but a BEIR folder stands for the judgements of that split."""

    def chosen(pattern: str | Path) -> str | Path:
        pattern = _fetched_whole(pattern)
        qrels = Path(os.path.expanduser(pattern)) / "qrels"
        if not qrels.is_dir():
            if len(judged := [path for path in find_files(pattern) if path.absolute().parent.name == "qrels"]) > 1:
                raise UserError(
                    f"{pattern} holds {judged[0]} and {judged[1]}. Name one, or the folder that holds qrels/."
                )
            return pattern
        if not (found := sorted(qrels.glob(f"{split}.*"))):
            raise UserError(f"{qrels} has no {split}.tsv. Name one of its files in place of {pattern}.")
        return found[0]

    return find_files([*map(chosen, always_iterable(patterns))])


def find_corpus(patterns: Files) -> list[Path]:
    """As `find_files`, but a BEIR folder stands for its corpus."""
    paths = (Path(os.path.expanduser(_fetched_whole(pattern))) for pattern in always_iterable(patterns))
    return find_files([_only_file(path, "corpus") if (path / "qrels").is_dir() else path for path in paths])


def is_beir(pattern: str) -> bool:
    path = Path(_fetched_whole(pattern)).expanduser().absolute()
    return (path / "qrels").is_dir() or path.parent.name == "qrels"


def _fetched_whole(pattern: str | Path) -> str | Path:
    """A URL that names a BEIR folder, or a table of its judgements, becomes its local copy."""
    if not urls.is_url(pattern):
        return pattern
    folder = re.sub(r"/qrels/[^/]+$", "", urls.join(pattern))
    if "qrels" not in Bucket(folder).children():
        return pattern
    on_disk(folder)
    return urls.fetched_copy(pattern)


def read_texts(path: Path, reading: Reading) -> Iterator[Text]:
    def text(record: Record) -> Text:
        name = "_id" if "_id" in record.fields else "id"
        return Text(
            record.line, one_label(record.get(name), record.line, name), titled_text(record), record.text("text")
        )

    return reading.sift(text, _records(path, ("text",), reading))


def title_column(record: Record) -> str | None:
    return "title" if "title" in record.fields else find_name("title", record.fields)


def titled_text(record: Record) -> str:
    column = title_column(record)
    title = record.text(column) if column and record.fields[column] else ""
    return f"{title} {record.text('text')}".strip()


def role_in_file(name: str) -> str | None:
    """Whether a file's texts are a "query" or a "document" each, if it is named as BEIR's are."""
    return _ROLES.get(os.path.basename(name).partition(".")[0])


def _records(path: Path, names: tuple[str, ...], reading: Reading) -> Iterator[Record]:
    header = Header(lambda cells: {name_key(cell[:200]) for cell in cells} >= {*map(name_key, names)})
    settings = TableSettings.pick({name: getattr(reading.settings, name) for name in ReadingSettings.fields()})
    return read_table(path, settings, reading, header)


def _only_file(folder: Path, stem: str) -> Path:
    found = sorted(path for path in folder.glob(f"{stem}.*") if path.is_file())
    if len(found) != 1:
        has = " and ".join(path.name for path in found) or "none"
        raise UserError(f"{folder} must have one {stem}.jsonl beside qrels/, and has {has}.")
    return found[0]
