"""Label names and their numbers."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tfbert.console import log, printable
from tfbert.data.hold_out import plain_text
from tfbert.errors import UserError, suggestion
from tfbert.readers.labels import class_name
from tfbert.readers.lines import Line

MAX_LABELS = 50_000
DISTILLED = "tfbert_distilled"  # A head whose labels are its teacher's says so.
LABEL_COUNTS = "tfbert_label_counts"  # How many training texts have each label, by its name.
KNOWN_LABELS = "tfbert_known_labels"  # The numbers of the labels whose rows came from the starting model.
POSITIVE_LABEL = "tfbert_positive_label"
OF_TRAINING = (LABEL_COUNTS, KNOWN_LABELS, POSITIVE_LABEL)  # They change no prepared row.
_SUGGESTIONS = 10  # Each takes a search through all labels.


def collect_labels(found: Iterable[tuple[Line, str]], start: Mapping[str, Any]) -> dict[str, Any]:
    """The `id2label` and `label2id` of config.json: sorted, or as in the starting head if it has the same labels."""
    spellings: dict[str, tuple[str, Line]] = {}
    counts: collections.Counter[str] = collections.Counter()
    for line, label in found:
        counts[label] += 1
        if counts[label] > 1:
            continue
        first, first_line = spellings.setdefault(spelling(label), (label, line))
        if first != label:
            raise line.refusal(
                f"the label {label!r} differs only in case or spaces from {first!r} ({first_line.where}). Use one."
            )
        if len(spellings) > MAX_LABELS:
            raise line.refusal(f"there are more than {MAX_LABELS:,} different labels. Is this the right column?")
    if not counts:
        raise UserError("No training text has a label, so there is nothing to learn.")
    shown = ", ".join(f"{printable(label)} ({count:,})" for label, count in counts.most_common(20))
    log.info(f"{len(counts):,} labels: {shown}{', ...' if len(counts) > 20 else ''}")
    if len(counts) > 2 and (placeholders := counts.keys() & {"-", "-1"}):
        log.warning(f"{min(placeholders)!r} is trained as a class. If it means no label, take those rows out.")
    names = sorted(counts)
    if len(names) < 2:
        raise UserError(f"Every training label is {names[0]!r}, so there is nothing to learn.")
    if all(name.removeprefix("-").isdecimal() for name in names):
        names.sort(key=int)
    if sorted(before := list(start.get("id2label", {}).values())) == sorted(names):
        names = before
    return naming(names)


def naming(names: Sequence[str]) -> dict[str, Any]:
    return {
        "id2label": {str(index): name for index, name in enumerate(names)},
        "label2id": {name: index for index, name in enumerate(names)},
    }


def spelling(label: str) -> str:
    return plain_text(label).replace(" ", "")


def as_users_write(names: Sequence[str]) -> Sequence[str]:
    """transformers' default names stand for numbers."""
    numbers = [*map(str, range(len(names)))]
    return numbers if list(names) == [f"LABEL_{number}" for number in numbers] else names


class Labels:
    def __init__(self, head: Mapping[str, Any]) -> None:
        self._problem = "is not among the teacher's" if head.get(DISTILLED) else "was not seen in training"
        self.names: list[str] = list(head["id2label"].values())
        self.ids = {name: index for index, name in enumerate(self.names)}
        self.ids |= {name: index for index, name in enumerate(as_users_write(self.names))}
        self.ids = {class_name(name): index for name, index in self.ids.items()} | self.ids
        self._unseen = 0

    def id(self, label: str, line: Line) -> int:
        if label not in self.ids:
            known = ", ".join(self.names[:20]) + (", ..." if self.names[20:] else "")
            self._unseen += 1
            hint = suggestion(label, self.names) if self._unseen <= _SUGGESTIONS else ""
            raise line.error(f"the label {label!r} {self._problem} ({printable(known)}).{hint}")
        return self.ids[label]

    @functools.cached_property
    def _by_spelling(self) -> dict[str, str]:
        return {spelling(name): name for name in self.ids}

    def refuse_misspelt(self, label: str, line: Line) -> None:
        if label not in self.ids and (name := self._by_spelling.get(spelling(label))):
            raise line.refusal(f"the label {label!r} differs only in case or spaces from the model's {name!r}.")

    def tell_unseen(self, found: Iterable[tuple[Line, str]]) -> None:
        """Of held-out labels. If the head has none of them, the files are for another model."""
        listed = list(found)
        unseen = [(line, label) for line, label in listed if label not in self.ids]
        if unseen and len(unseen) == len(listed):
            self.id(unseen[0][1], unseen[0][0])
        for line, label in unseen[:1]:
            log.warning(
                f"{len(unseen):,} time(s), a held-out row has a label that the model lacks, which counts as wrong: "
                f"first {label!r} ({line.where}).{suggestion(label, self.names)}"
            )
