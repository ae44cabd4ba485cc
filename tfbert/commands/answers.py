"""A model's answer beside the record that it is for: as a line of JSON, or as a row of a table."""

import heapq
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfbert import files, writers
from tfbert.readers import lines
from tfbert.readers.inputs import Source
from tfbert.readers.records import Record, name_key
from tfbert.streams import Spool

# A JSON line's own field of such a name is never passed on, lest a program take it for the model's.
_OF_ANSWERS = {"label", "labels", "score", "value", "answer", "start", "end", "error"}
_OF_INPUTS = {"text", "text_pair", "question", "context"}


class Answered(NamedTuple):
    record: Record
    read: Collection[str]  # The record's fields that the model has read.
    answer: dict[str, Any]

    def with_likeliest(self, count: int) -> "Answered":
        """A classifier's answer with so many `probabilities`, the highest first."""
        if "probabilities" not in self.answer:
            return self
        likeliest = heapq.nlargest(count, self.answer["probabilities"].items(), key=lambda pair: pair[1])
        return self._replace(answer=self.answer | {"probabilities": dict(likeliest)})

    def as_json(self) -> dict[str, Any]:
        """A table's row keeps all its cells. A JSON object keeps its `id`, and the plain values beside its texts."""
        fields = self.record.fields
        if self.record.is_row:
            cells = json.loads(json.dumps(files.json_safe(fields), default=str))  # Parquet has dates, for one.
            return cells | _beside(self.answer, {*map(name_key, fields)})
        left_out = {*_OF_ANSWERS, *self.answer, *self.read, *_OF_INPUTS}
        plain = {name for name, value in fields.items() if not isinstance(value, list | dict)} - left_out
        return files.json_safe({name: fields[name] for name in fields if name == "id" or name in plain}) | self.answer

    def cells(self, ranks: int) -> dict[str, Any]:
        """The answer for a table, where a classifier gives its `ranks` likeliest labels in place of all."""
        cells = dict(self.answer)
        if "embedding" in cells:
            cells["embedding"] = np.array(cells["embedding"], np.float32)
        probabilities = cells.pop("probabilities", {})
        runners_up = itertools.islice(probabilities.items(), 1 if "label" in cells else 0, ranks)
        for rank, (label, score) in enumerate(runners_up, 2 if "label" in cells else 1):
            cells |= {f"label_{rank}": label, f"score_{rank}": score}
        return cells


def write_answers(path: Path, answers: Iterable[Answered], source: Source, top_k: int | None) -> None:
    """Writes the kind of file that the path's suffix asks for. `top_k` is the flag, if it was given."""
    if writers.is_array(path):
        writers.write_rows(path, (found.answer for found in answers))
    elif writers.is_table(path):
        answers = writers.fitting(path, answers, lambda found: found.record.fields)
        writers.write_rows(path, _rows(answers, top_k or 0), _arrow_types(source))
    else:
        writers.write_rows(path, (found.as_json() for found in answers))


def _rows(answers: Iterable[Answered], ranks: int) -> Iterator[dict[str, Any]]:
    """A table's rows. JSON objects may differ in their fields, so the free names are known only at the end."""
    names: dict[str, None] = {}
    spool = Spool()
    for found in answers:
        names |= dict.fromkeys(found.record.fields)
        spool.keep((found.record.fields, found.cells(ranks)))
    taken = {*map(name_key, names)}
    for fields, cells in spool:
        yield names | fields | _beside(cells, taken)


def _beside(answer: Mapping[str, Any], taken: Collection[str]) -> dict[str, Any]:
    def free(name: str) -> str:
        return free(f"predicted_{name}") if name_key(name) in taken else name

    return {free(name): value for name, value in answer.items()}


def _arrow_types(source: Source) -> dict[str, Any]:
    import pyarrow.parquet

    is_parquet = isinstance(source, Path) and source.is_file() and lines.is_parquet(source)
    return {field.name: field.type for field in pyarrow.parquet.read_schema(source)} if is_parquet else {}
