"""A head's labels and their numbers, and how a new head takes them over from an old one."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from tfbert.console import log
from tfbert.errors import suggestion
from tfbert.items.labels import class_name, listed, spelling
from tfbert.modeling import ModelFolder
from tfbert.modeling.layers import Dense
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.lines import Line
from tfbert.tasks.head import Head

if TYPE_CHECKING:
    from tfbert.tasks.base import Task

AnyTask = TypeVar("AnyTask", bound="Task")
_SUGGESTIONS = 10  # Each takes a search through all labels.
_OUTSIDE = "O"  # Every tagger has this label, whatever it is for.


def as_users_write(names: Sequence[str]) -> Sequence[str]:
    """The names, or if they are transformers' LABEL_0, LABEL_1 and so on, the numbers that those stand for."""
    numbers = [str(number) for number in range(len(names))]
    return numbers if list(names) == [f"LABEL_{number}" for number in numbers] else names


class Labels:
    """Finds the numbers of a head's labels, however a file writes them."""

    def __init__(self, names: Sequence[str], are_teachers: bool = False) -> None:
        self.names = names
        exact = {name: number for own in (names, as_users_write(names)) for number, name in enumerate(own)}
        self.ids = {class_name(name): number for name, number in exact.items()} | exact
        self._problem = "is not among the teacher's" if are_teachers else "was not seen in training"
        self._refused = 0

    def require_known(self, label: str, line: Line) -> None:
        if label not in self.ids:
            self._refused += 1
            hint = suggestion(label, self.names) if self._refused <= _SUGGESTIONS else ""
            if label.isdecimal() and not any(map(str.isdecimal, self.ids)):
                hint = " Give the numbers' names, from 0 on, with --label-names."
            raise line.error(f"the label {label!r} {self._problem} ({listed(self.names)}).{hint}")

    def refuse_misspelt(self, label: str, line: Line) -> None:
        if label not in self.ids and spelling(label) in self._by_spelling:
            name = self._by_spelling[spelling(label)]
            raise line.refusal(f"the label {label!r} differs only in case or spaces from the model's {name!r}.")

    @functools.cached_property
    def _by_spelling(self) -> dict[str, str]:
        return {spelling(name): name for name in self.ids}

    def tell_unseen(self, held_out: Sequence[tuple[Line, str]]) -> None:
        """Warns of held-out labels that the head lacks. If it lacks them all, the files are for another model."""
        unseen = [(line, label) for line, label in held_out if label not in self.ids]
        if not unseen:
            return
        line, label = unseen[0]
        if len(unseen) == len(held_out):
            self.require_known(label, line)
        log.warning(
            f"{len(unseen):,} time(s), a held-out row has a label that the model lacks, which counts as wrong: "
            f"first {label!r} ({line.where}).{suggestion(label, self.names)}"
        )


class OldRow(NamedTuple):
    """The row of a starting head's weights from which a label begins."""

    number: int
    factor: float = 1.0


def matching_rows(names: Sequence[str], before: Sequence[str]) -> dict[int, OldRow]:
    """The old head's row for each of the names that it has, in whatever case. A head for another job has none."""
    if len(before) < 2:
        return {}
    by_name = {name: number for number, name in enumerate(as_users_write(before))}
    by_spelling = {spelling(name): number for name, number in by_name.items()}
    rows = {
        place: OldRow(by_name.get(name, by_spelling[spelling(name)]))
        for place, name in enumerate(names)
        if spelling(name) in by_spelling
    }
    return rows if any(names[place] != _OUTSIDE for place in rows) else {}


def continued(names: Sequence[str], before: Sequence[str], drops: bool) -> list[str]:
    """The old head's labels in their order, and then the new ones. With `drops`, only those among `names`."""
    rows = matching_rows(names, before)
    if not rows:
        return list(names)
    old = {} if drops else dict(enumerate(as_users_write(before)))
    old |= {row.number: names[place] for place, row in rows.items()}
    new = [name for place, name in enumerate(names) if place not in rows]
    return [old[number] for number in sorted(old)] + new


def inherit_labels(task: AnyTask, before: Head, start: StartingPoint) -> AnyTask:
    """The task with the labels of the starting head too, and a note of which labels that one knows."""
    own = task.head.labels
    labels = continued(own, before.labels, getattr(task.settings, "drop_labels", False))
    task = task.with_head(task.head.with_labels(labels))
    # A run's own checkpoint knows every label, and remembers which of them its starting model did.
    known = before.known_labels if start.begun_from else sorted(task.inherited_rows(before))
    if absent := sorted(set(labels) - set(own)):
        log.info(
            f"The model keeps {len(absent):,} label(s) that --train lacks ({listed(absent, 5)}). They fade without "
            "texts of their own. --drop-labels gives them up."
        )
    elif not (known or start.begun_from):
        log.info("The starting model's labels are those of another job, so the head is new.")
    return task.with_head(task.head.replace(known_labels=known or None))


def copy_rows(rows: Mapping[int, OldRow], folder: ModelFolder, head: Dense) -> None:
    """Sets some rows of a new head's weights from those in a folder."""
    for variable in head.weights:
        old = folder.weight_files.read(variable.name).astype(np.float32)
        values = np.array(variable)
        for place, row in rows.items():
            values[place] = row.factor * old[row.number]
        variable.assign(values)
