"""Queries whose relevant documents are named by their ids."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from tfbert.config import TableSettings
from tfbert.errors import UserError
from tfbert.formats.beir import Beir
from tfbert.readers.cells import Numbers, one_label
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record, find_name, name_key
from tfbert.readers.tables import header_with, read_table

_COLUMNS = ("query", "id")
_REMEDY = (
    "A table of judgements has a `query`, the `id` of a document as `tfbert search` prints it, and perhaps a `grade`."
)


class Judgements(NamedTuple):
    """The judgements of one file. Both tables go by the queries' ids."""

    path: Path
    queries: dict[str, str]
    grades: dict[str, dict[str, float]]  # Of the relevant documents. A query may have none.

    @classmethod
    def of_beir(cls, beir: Beir, reading: Reading) -> Self:
        """As in BEIR, every judged query counts."""
        grades = beir.judgements(reading)
        if not reading.rules.reads_by_format:
            grades = {query: own for query, own in grades.items() if own}
        return cls(beir.qrels, {query.id: query.text for query in beir.judged_queries(grades, reading)}, grades)

    @classmethod
    def of_table(cls, path: Path, settings: TableSettings, reading: Reading) -> Self:
        """A row for each query and document. A query's text is its id."""
        number = Numbers(has_commas=None)

        def judgement(record: Record) -> tuple[str, str, float]:
            query, document = (one_label(record.get(name, _REMEDY), record.line, name) for name in _COLUMNS)
            if graded := find_name("grade", record.fields):
                return query, document, number(record.line, one_label(record.fields[graded], record.line, graded))
            if others := [name for name in record.fields if name_key(name) not in _COLUMNS]:
                raise record.line.refusal(
                    f"there is no `grade`, and {others[-1][:40]!r} might say that a row is not relevant. Name the "
                    "column that says so `grade`, with 0 for no, or keep only `query` and `id`."
                )
            return query, document, 1

        grades: dict[str, dict[str, float]] = {}
        records = read_table(path, settings, reading, header_with(_COLUMNS))
        for query, document, grade in reading.sift(judgement, records):
            if grades.setdefault(query, {}).setdefault(document, grade) != grade:
                raise UserError(f"{path} has two grades of {document!r} for {query[:80]!r}. Keep one.")
        relevant = {query: {name: one for name, one in own.items() if one > 0} for query, own in grades.items()}
        if not any(relevant.values()):
            raise UserError(f"{path} calls no document relevant.")
        return cls(path, {query: query for query in grades}, relevant)

    def wanted(self) -> set[str]:
        return {name for own in self.grades.values() for name in own}

    def among(
        self, ids: Iterable[str], corpus: str, reading: Reading, keeps_same_ids: bool
    ) -> tuple[list[dict[int, float]], dict[int, int]]:
        """A collection's `relevant` and `itself`, given its documents' ids.

        As in BEIR, a query does not find the document that has its own id.
        """
        wanted = self.wanted()
        places = {query: place for place, query in enumerate(self.queries)}
        numbers = dict[str, int]()
        itself = {}
        name = ""
        for number, name in enumerate(ids):
            if name in wanted:
                numbers[name] = number
            if name in places and not keeps_same_ids:
                itself[places[name]] = number
        if not numbers:
            raise UserError(
                f"{corpus} has none of the documents that {self.path} names. Its ids are like {name[:200]!r}, "
                f"and those like {min(wanted)[:200]!r}."
            )
        if missing := sorted(wanted - numbers.keys()):
            lacking = f"{corpus} lacks {len(missing):,} relevant document(s), such as {missing[0]!r}."
            reading.warn("missing", f"{lacking} They count as not found.")
            numbers |= {name: -number for number, name in enumerate(missing, 1)}
        relevant = [{numbers[name]: grade for name, grade in self.grades[query].items()} for query in self.queries]
        hidden = [query for query, document in itself.items() if document in relevant[query]]
        problem = f"In {self.path}, {len(hidden):,} queries have the id of a relevant document, which BEIR never finds."
        if not reading.rules.reads_by_format:
            itself = {query: document for query, document in itself.items() if query not in hidden}
        elif 2 * len(hidden) > len(self.queries):
            raise UserError(f"{problem} Give --keep-same-ids.")
        elif hidden:
            reading.warn("same ids", f"{problem} --keep-same-ids lets them.")
        return relevant, itself
