"""The checks of any format: no field that could change the meaning goes unread, and the texts are prose."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from tfbert.formats.base import SAMPLE, Format, Source
from tfbert.readers.cells import as_list, unpacked
from tfbert.readers.records import Record, name_key, name_keys, show
from tfbert.readers.skimming import Block, Wanted
from tfbert.streams import look_ahead

Item = TypeVar("Item")
_NO = ("false", "no", "0", "0.0", "-1")
_YES = ("true", "yes", "1", "1.0")
_TURNED_DOWN = re.compile("(reject|discard)(ed)?|ignored?|skip(ped)?|invalid|wrong|incorrect")
_NO_PROSE = re.compile(
    r"""[a-z]{0,12}[-_:]?\d+ | [\da-f-]{16,} | \[[\d\s,'"]+\]  # Ids.
    | (\.{0,2}/|[a-z]:\\|[a-z\d]+://)\S+ | \S+\.(txt|md|html?|json|pdf|docx?|png|jpe?g|wav|mp3)  # Paths.""",
    re.IGNORECASE | re.VERBOSE,
)


class Sign(NamedTuple):
    """What shows that a field bears on the meaning of its record."""

    name: str  # A pattern for the key of the field's name.
    value: Callable[[Any], Any]
    meaning: str
    remedy: str = "Take such records out if it says that their labels are wrong"  # One besides ignoring the field.


def says_no(value: Any) -> bool:
    return any(str(one).strip().lower() in _NO for one in as_list(unpacked(value)))


_VERDICTS = (
    Sign(
        "answer|verdict|decision|(review|annotation|label)?(status|state)",
        lambda value: _TURNED_DOWN.fullmatch(str(value).strip().lower()),
        "a verdict",
    ),
    Sign("(is)?(accepted|approved|confirmed|correct|keep)", says_no, "a verdict"),
    Sign(
        "(is|was)?((reject|discard)(ed)?|(ignor|delet|exclud)ed?|skip(ped)?|cancell?ed)",
        lambda value: str(value).strip().lower() in _YES,
        "a verdict",
    ),
)
_REVIEW = Sign(  # Under so many names, only the plainest words count.
    "q[ac]|.*(answer|verdict|decision|status|state|result|outcome|review|check|valid|verif|moderat|approv).*",
    lambda value: re.fullmatch(r"\s*(reject|discard)(ed)?\s*([-:(,].*)?", str(value), re.IGNORECASE),
    "a verdict",
)


class UnreadFields:
    """Refuses a record with a verdict, or with one of the task's `signs`, in a field that nothing accounts for."""

    def __init__(self, source: Source, format: Format, used: Iterable[str | None], signs: Sequence[Sign] = ()) -> None:
        ignored = (source.settings.ignore_columns or "").split(",")
        self._accounted = name_keys([*format.explains, *ignored, *filter(None, used)])
        self._signs = [*_VERDICTS, *signs] if source.reading.rules.reads_by_format else []
        self._signs += [_REVIEW] * source.reading.rules.doubts_any_review
        self._names: Collection[str] = ()
        self.watched: list[tuple[str, Sign]] = []

    def check(self, record: Record) -> None:
        if record.fields.keys() != self._names:
            self._names = record.fields.keys()
            unread = [name for name in self._names if name_key(name) not in self._accounted]
            self.watched = [
                (name, sign) for name in unread for sign in self._signs if re.fullmatch(sign.name, name_key(name))
            ]
        for name, sign in self.watched:
            if sign.value(record.fields[name]):
                raise record.line.refusal(
                    f"{name!r} holds {show(record.fields[name])}, which looks like {sign.meaning} and would not be "
                    f"read. {sign.remedy}, or give --ignore-columns {name!r}."
                )

    def guarding(self, wanted: Wanted) -> Wanted:
        """The same for a skimmer, which leaves a block to `check` if one of its rows has a sign."""

        def answers_in(block: Block) -> list[Any]:
            if any(sign.value(cell) for name, sign in self.watched for cell in _distinct(block[name])):
                return [None] * len(block[wanted.texts[0]])
            return wanted.answers_in(block)

        return Wanted(wanted.texts, [*wanted.others, *(name for name, _ in self.watched)], answers_in)


def _distinct(cells: list[Any]) -> Iterable[Any]:
    try:
        return set(cells)
    except TypeError:  # Parquet's lists.
        return cells


def with_prose(items: Iterable[Item], texts_of: Callable[[Item], Sequence[str]], source: Source) -> Iterator[Item]:
    """A file's items, unless nearly all of the first have an id or a path in the place of one of their texts."""
    sample, items = look_ahead(items, SAMPLE)
    for column in itertools.zip_longest(*map(texts_of, sample)):
        texts = [text for text in column if text is not None]
        odd = [text for text in texts if len(text) < 1000 and _NO_PROSE.fullmatch(text.strip())]
        if len(odd) > 0.9 * len(texts) and 2 * len(texts) > len(sample):
            source.reading.doubt(
                f"The texts of {source.path} look like ids or paths, such as {odd[0][:60]!r}. Give a file with the "
                "texts themselves, or name their column."
            )
    return items
