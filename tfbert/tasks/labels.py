"""Label names and their numbers: as the training data has them, and as a new head takes them over from an old one."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from tfbert.console import log, printable
from tfbert.data.hold_out import plain_text
from tfbert.errors import UserError, suggestion
from tfbert.modeling import ModelFolder
from tfbert.modeling.layers import Dense
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.labels import class_name
from tfbert.readers.lines import Line
from tfbert.tasks.head import Head

if TYPE_CHECKING:
    from tfbert.tasks.base import Task

AnyTask = TypeVar("AnyTask", bound="Task")
MAX_LABELS = 50_000
_SHOWN = 20
_SUGGESTIONS = 10  # Each takes a search through all labels.
_OUTSIDE = "O"  # Every tagger has this label, whatever it is for.


def collect_labels(found: Iterable[tuple[Line, str]], before: Sequence[str] = ()) -> dict[str, int]:
    """How often each label occurs, in the order of the head: sorted, or as `before` if that has the same labels."""
    first_of_spelling: dict[str, tuple[str, Line]] = {}
    counts = collections.Counter[str]()
    for line, label in found:
        counts[label] += 1
        if counts[label] > 1:
            continue
        first, first_line = first_of_spelling.setdefault(spelling(label), (label, line))
        if first != label:
            raise line.refusal(
                f"the label {label!r} differs only in case or spaces from {first!r} ({first_line.where}). Use one."
            )
        if len(counts) > MAX_LABELS:
            raise line.refusal(f"there are more than {MAX_LABELS:,} different labels. Is this the right column?")
    if not counts:
        raise UserError("No training text has a label, so there is nothing to learn.")
    log.info(f"{len(counts):,} labels: {listed([f'{label} ({count:,})' for label, count in counts.most_common()])}")
    placeholders = counts.keys() & {"-", "-1"}
    if placeholders and len(counts) > 2:
        log.warning(f"{min(placeholders)!r} is trained as a class. If it means no label, take those rows out.")
    names = sorted(counts)
    if len(names) < 2:
        raise UserError(f"Every training label is {names[0]!r}, so there is nothing to learn.")
    if all(name.removeprefix("-").isdecimal() for name in names):
        names.sort(key=int)
    if sorted(before) == sorted(names):
        names = list(before)
    return {name: counts[name] for name in names}


def listed(names: Sequence[str], most: int = _SHOWN) -> str:
    """The first few, for a message."""
    return printable(", ".join(names[:most])) + (", ..." if len(names) > most else "")


def spelling(label: str) -> str:
    """Equal for labels that differ only in case or spaces."""
    return plain_text(label).replace(" ", "")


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
