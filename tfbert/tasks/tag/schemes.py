"""The spellings of tag schemes. Which one a file has follows from all its tags together, never from one."""

import re
from collections.abc import Callable, Collection

from tfbert.readers.tag_columns import TAG

_OUTSIDE = {"O", "o", "-", "_", "OUT", "Outside"}
_PLACE = "(?P<place>[BIMESLUW])"
_SPELLINGS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (rf"{_PLACE}[-_:./](?P<label>.+)", rf"(?P<label>.+)[-_:./]{_PLACE}", f"{_PLACE}(?P<label>)")
]


def respelling(tags: Collection[str]) -> Callable[[str], str] | None:
    """What turns each of a file's tags into the form of B-PER. None if they have it, or mark no entities."""
    inside = set(tags) - _OUTSIDE
    if set(tags) <= {"B", "I", "O"} or all(map(TAG.match, tags)):
        return None
    for spelling in _SPELLINGS:
        matches = [spelling.fullmatch(tag) for tag in inside]
        if all(matches) and {match["place"].upper() for match in matches if match} & {"B", "I"}:
            return lambda tag: "O" if tag in _OUTSIDE else _prefixed(spelling, tag)
    # Without an O they are such as parts of speech, where each word stands alone.
    if "O" in tags and not any(map(TAG.match, inside)):
        return lambda tag: tag if TAG.match(tag) else f"I-{tag}"
    return None


def _prefixed(spelling: re.Pattern[str], tag: str) -> str:
    match = spelling.fullmatch(tag)
    return f"{match['place'].upper().replace('W', 'S')}-{match['label'] or 'ENTITY'}" if match else tag
