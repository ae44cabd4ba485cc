"""Hugging Face's Parquet, whose metadata has the names of each `ClassLabel` column's numbers. -1 means no label."""

import json
from collections.abc import Iterator
from typing import Any

from tfbert.errors import reading_errors
from tfbert.formats.base import Chosen, Format, Source
from tfbert.readers.lines import is_parquet
from tfbert.readers.records import Record


def _recognises(source: Source) -> bool:
    return is_parquet(source.path)


def _read(source: Source) -> Iterator[Record]:
    columns = class_names(source)
    for record in source.records():
        for column, names in columns.items():
            record.fields[column] = _named(record.fields.get(column), names)
        yield record


def _wants_names(source: Source) -> bool:
    """Whether the numbers are classes, for which no flag has names."""
    settings = source.settings
    if source.task == "classify":
        return source.reading.rules.reads_by_format and not (settings.label_names or settings.regression)
    return source.task == "tag" and not settings.tag_names


def class_names(source: Source) -> dict[str, list[str]]:
    """The names, by column. A model that knows none of a column's has learnt its numbers, which then stay."""
    import pyarrow.parquet

    if not _wants_names(source):
        return {}
    known = {label.casefold(): label for label in source.known_labels}
    columns = {}
    with reading_errors(f"the class names in {source.path}"):
        metadata = pyarrow.parquet.read_schema(source.path).metadata or {}
        features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features") or {}
        for column, feature in features.items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(inner, dict) and inner.get("_type") == "ClassLabel":
                names = [known.get(name.casefold(), name) for name in inner["names"]]
                is_foreign = known and set(names).isdisjoint(source.known_labels)
                columns[column] = [str(number) for number in range(len(names))] if is_foreign else names
    return columns


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(inner, names) for inner in value]
    if value == -1:
        return Chosen()
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else value


PARQUET = Format("parquet", ("classify", "tag", "qa", "embed"), _recognises, _read)
