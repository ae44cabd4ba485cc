"""What a new head takes over from the starting model's: its labels, and the row of weights that each one has."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfbert.modeling import ModelFolder
from tfbert.modeling.layers import Dense
from tfbert.tasks.finetuning.labels import as_users_write, spelling

_OUTSIDE = "O"  # Every tagger has it, whatever it is for.


class OldRow(NamedTuple):
    number: int
    factor: float = 1.0


def matching_rows(names: Sequence[str], before: Sequence[str]) -> dict[str, OldRow]:
    """The old head's row for each name that it has, in whatever case. A head for another job has none."""
    if len(before) < 2:
        return {}
    before = as_users_write(before)
    by_spelling = {spelling(name): index for index, name in enumerate(before)}
    by_name = {name: index for index, name in enumerate(before)}
    found = {name: by_name.get(name, by_spelling.get(spelling(name))) for name in names}
    rows = {name: OldRow(index) for name, index in found.items() if index is not None}
    return rows if rows.keys() - {_OUTSIDE} else {}


def continued(names: Sequence[str], before: Sequence[str], drops: bool) -> list[str]:
    """The old head's labels in their order, and then the new ones. With `drops`, only those among `names`."""
    if not (rows := matching_rows(names, before)):
        return list(names)
    old = {} if drops else dict(enumerate(as_users_write(before)))
    old |= {row.number: name for name, row in rows.items()}
    return [*dict(sorted(old.items())).values(), *(name for name in names if name not in rows)]


def copy_rows(rows: Mapping[int, OldRow], folder: ModelFolder, head: Dense) -> None:
    for variable in head.weights:
        old, values = folder.weight_files.read(variable.name).astype(np.float32), np.array(variable)
        for index, row in rows.items():
            values[index] = row.factor * old[row.number]
        variable.assign(values)
