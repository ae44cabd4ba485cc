"""The spellings of tag schemes. Which one a file has follows from all its tags together, never from one."""

import collections
import re
from collections.abc import Callable

from tfbert.errors import UserError
from tfbert.formats.conll import TAG

_OUTSIDE = ("O", "o", "-", "_", "OUT", "Outside", "Other", "OTHER", "other", "NONE", "None")  # The first that occurs.
_PREFIXED_OUTSIDE = {"B-O", "I-O"}  # Some data sets give every tag a prefix.
_FEWEST_OUTSIDE = 0.15  # As a share of the words. Some sets of parts of speech have an O for pronouns.
_PLACE = "(?P<place>[BIMESLUW]|Begin|Inside|End|Single)"
_SPELLINGS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (rf"{_PLACE}[-_:./ ](?P<label>.+)", rf"(?P<label>.+)[-_:./]{_PLACE}", f"{_PLACE}(?P<label>)")
]


def respelling(tags: collections.Counter[str], source: str, mends_outside: bool = True) -> Callable[[str], str] | None:
    """What turns each of a file's tags into the form of B-PER. None if they have it, or mark no entities."""
    if "*" in tags and any(tag.startswith("(") for tag in tags):
        raise UserError(f"{source} marks its entities with brackets, as in (PERSON*. Write them as B-PERSON, I-PERSON.")
    if mends_outside and "O" not in tags and tags.keys() & _PREFIXED_OUTSIDE:
        return lambda tag: "O" if tag in _PREFIXED_OUTSIDE else tag
    if tags.keys() <= {"B", "I", "O"} or all(map(TAG.match, tags)):
        return None
    outside = next((tag for tag in _OUTSIDE if tag in tags), "O")
    inside = tags.keys() - {outside}
    for spelling in _SPELLINGS:
        matches = [spelling.fullmatch(tag) for tag in inside]
        if all(matches) and {match["place"][0].upper() for match in matches if match} & {"B", "I"}:
            return lambda tag: "O" if tag == outside else _prefixed(spelling, tag)
    if tags[outside] >= _FEWEST_OUTSIDE * tags.total() and not any(tag.startswith(("B-", "I-")) for tag in inside):
        return lambda tag: "O" if tag == outside else tag if tag.startswith(("B-", "I-")) else f"I-{tag}"
    return None  # Such as parts of speech, where each word stands alone.


def _prefixed(spelling: re.Pattern[str], tag: str) -> str:
    match = spelling.fullmatch(tag)
    return f"{match['place'][0].upper().replace('W', 'S')}-{match['label'] or 'ENTITY'}" if match else tag
