"""The apostrophes that keep a spreadsheet from running the cells of our CSV and TSV files, and their undoing.

A user's own file keeps every apostrophe. So ours are told by their header, which quotes its last name without need and
leaves others bare, as no other program does. Any CSV reader takes that for the same names.
"""

import re

_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
_HARMLESS = re.compile(r"\s*[-+]?[\d.,]*([eE][-+]?\d+)?%?\s*")  # A number with its sign, or a dash alone.
# A spreadsheet that parts cells by semicolons, as many locales do, would begin a formula here.
_INNER = r"(?<=[;\t\r\n]){}(?='*(?:=|[-+@]\w+[(|!]))"
_INNER_PLACE, _INNER_MARK = re.compile(_INNER.format("")), re.compile(_INNER.format("'"))
_QUOTED_LAST = re.compile(r'([,\t])"[a-z_]+\d*"$')
_BARE_NAME = re.compile(r"[^\W\d]|^1[,\t]2[,\t]")  # Some programs leave numbers bare. Ours count unnamed columns.


def escaped(cell: str) -> str:
    """Apostrophes that already stand before a formula get one more, so that each can be undone."""
    return _INNER_PLACE.sub("'", "'" * _is_formula(cell) + cell)


def unescaped(cell: str) -> str:
    cell = _INNER_MARK.sub("", cell)
    return cell.removeprefix("'") if _is_formula(cell) else cell


def _is_formula(cell: str) -> bool:
    bare = cell.lstrip("'")
    return bool(_FORMULA.match(bare)) and not _HARMLESS.fullmatch(bare)


def our_delimiter(header: str) -> str | None:
    """None unless the line is the header of a file whose cells are `escaped`, and quoted as in CSV."""
    last = _QUOTED_LAST.search(header)
    return last[1] if last and _BARE_NAME.search("".join(header.split('"')[::2])) else None
