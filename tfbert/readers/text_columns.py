"""Finds the columns that hold a text or a pair, by flag or by their usual names."""

from collections.abc import Iterable, Sequence

from tfbert.errors import suggestion
from tfbert.readers.records import Record, find_name, name_key

PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("#1 string", "#2 string"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("query", "passage"),
    ("sentence_a", "sentence_b"),
)
SINGLES = tuple((name,) for name in ("text", "sentence", "review", "content", "comment", "tweet", "message"))
TEXT_KEYS = {name_key(name) for names in (*PAIRS, *SINGLES) for name in names}
_SECOND = ("pair", "b", "2")  # After the text's own name, as in text_b.


def list_columns(record: Record) -> str:
    return f"The columns are {', '.join(repr(name[:40]) for name in list(record.fields)[:20])}."


def named_column(record: Record, wanted: str | None) -> str | None:
    """The column that a flag means by a name or a number."""
    if wanted is None:
        return None
    if found := find_name(wanted, names := list(record.fields)):
        return found
    # Where the names count from 0, as pandas gives them, a number is a name and never a place.
    if wanted.isdecimal() and 1 <= int(wanted) <= len(names) and names[:2] != ["0", "1"]:
        return names[int(wanted) - 1]
    hint = suggestion(wanted, (name[:100] for name in names))
    raise record.lacking(f"no column {wanted!r}. {list_columns(record)}{hint}")


def usual_columns(
    record: Record, sample: Sequence[Record], usual: Iterable[Sequence[str]] = (*PAIRS, *SINGLES)
) -> tuple[str | None, str | None]:
    """The text's column and its partner's, by the first of the `usual` names that the record has all of."""
    candidates = ([find_name(name, record.fields) for name in together] for together in usual)
    text, second, *_ = [*next(filter(all, candidates), []), None, None]
    seconds = filter(None, (find_name(f"{text}_{ending}", record.fields) for ending in _SECOND))
    return text, second or next((name for name in seconds if any(row.fields.get(name) for row in sample)), None)
