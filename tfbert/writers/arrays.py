"""The typed formats: Parquet for rows, and NumPy's for embeddings."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfbert.streams import Spool, in_groups
from tfbert.writers.table import Row, Table, as_text

_GROUP_ROWS = 8192


def write_parquet(path: Path, table: Table, types: Mapping[str, Any]) -> None:
    """A column that is not among the `types` gets that of its values, or is text if they have none in common."""
    import pyarrow
    import pyarrow.parquet

    found = {name: types.get(name, pyarrow.null()) for name in table.names}
    for group in in_groups(table, _GROUP_ROWS):
        for name, values in zip(table.names, zip(*group, strict=True), strict=True):
            found[name] = found[name] if name in types else _widened(found[name], values)
    schema = pyarrow.schema({name: pyarrow.string() if kind is None else kind for name, kind in found.items()})
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for group in in_groups(table, _GROUP_ROWS):
            columns = [
                [value if value is None else as_text(value) for value in values] if kind is None else values
                for kind, values in zip(found.values(), zip(*group, strict=True), strict=True)
            ]
            writer.write_table(pyarrow.table(columns, schema=schema))


def _widened(kind: Any, values: Sequence[Any]) -> Any:
    """The type that holds those of `kind` and the values too, or None."""
    import pyarrow

    if kind is None:
        return None
    try:
        schemas = [pyarrow.schema({"column": one}) for one in (kind, pyarrow.array(values).type)]
        widened = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return None
    return None if "struct<>" in str(widened) else widened  # Parquet has no empty objects.


def write_embeddings(path: Path, rows: Iterable[Row]) -> None:
    vectors, width = Spool(), 0
    for row in rows:
        width = len(vectors.keep(np.array(row["embedding"], "<f4")))
    header = {"descr": "<f4", "fortran_order": False, "shape": (len(vectors), width)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(vector.tobytes() for vector in vectors)
