"""Rows that wait on disk until all their columns are known."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tfbert.streams import Spool

Row = Mapping[str, Any]


class Table:
    """Iterating gives each row's cells, with None for those that it lacks."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._spool, names = Spool(), dict[str, None]()
        for row in rows:
            names |= dict.fromkeys(self._spool.keep(row))
        self.names = list(names)

    def __iter__(self) -> Iterator[list[Any]]:
        return ([row.get(name) for name in self.names] for row in self._spool)


def as_text(value: Any) -> str:
    """A list or an object becomes JSON. Half a surrogate pair, which only JSON can hold, is spelt out."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()
