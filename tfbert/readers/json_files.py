"""JSON Lines, and JSON documents with the line on which each of their records begins."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tfbert import limits
from tfbert.errors import UserError
from tfbert.readers.lines import Line, first_piece, new_tuple, suffix, whole_lines, whole_text
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record, show

_TOO_DEEP = f"the JSON is nested too deeply: the limit is {limits.NESTING} levels."
_OPENING = re.compile(r"\s*(\[?)\s*")
_SPACE = re.compile(r"\s*")
_AFTER_ITEM = re.compile(r"\s*(,\s*|(?=\]))")
_DECODER = json.JSONDecoder()


def is_json(path: Path, first: Line) -> bool:
    """Whether a file's name or its first line shows it to be JSON or JSON Lines."""
    starts_so = re.match(r'\s*(\[?\s*\{\s*"[^"]*"\s*:|[\[{\s]+$)', first.text[:1000])
    return suffix(path) in (".jsonl", ".ndjson", ".json") or bool(starts_so)


def json_records(first: Line, pieces: Iterable[Line], reading: Reading) -> Iterator[Record]:
    """The records of JSON Lines, which are streamed, or of an array or indented objects, which are read whole."""
    if re.match(r"\s*(\[|\{\s*$)", first.text):
        values = json_values(first, whole_text(pieces, limits.JSON_CHARACTERS))
        return reading.sift(lambda found: _as_record(*found), values)
    return reading.sift(parse_record, (line for line in whole_lines(pieces) if line.text.strip()))


def parse_record(line: Line) -> Record:
    """The record on one line of JSON Lines."""
    text = line.sound_text()
    try:
        value = json.loads(text)
        if len(text) > 2 * limits.NESTING and text.count("[") + text.count("{") > limits.NESTING:
            _check_depth(value)
    except json.JSONDecodeError as error:
        raise line.error(f"not a JSON object ({error.msg} at column {error.colno}); each line must be one.") from error
    except (ValueError, RecursionError) as error:
        raise line.error(_cause(error)) from error
    return _as_record(line, value)


def _as_record(line: Line, value: Any) -> Record:
    if not isinstance(value, dict):
        raise line.error(f'not a JSON object such as {{"text": "..."}}, but {show(value)}.')
    return new_tuple(Record, (line, value, False))


def json_values(first: Line, text: str) -> Iterator[tuple[Line, Any]]:
    """The items of an array, or else the values that follow each other, with the line on which each begins."""
    opening = _OPENING.match(text)
    assert opening
    closing = "]" if opening[1] else ""
    between = _AFTER_ITEM if opening[1] else _SPACE
    line = first._replace(text="")
    place = opening.end()
    counted = 0  # Up to here, the line breaks are in the line's number.
    is_one_line = closing and text.find("\n", 0, -1) < 0
    numbers = itertools.count(1)
    try:
        while text[place : place + 1] != closing:
            line = line._replace(number=line.number + text.count("\n", counted, place))
            counted = place
            value, place = _DECODER.raw_decode(text, place)
            _check_depth(value)
            yield line.record(next(numbers)) if is_one_line else line, value
            gap = between.match(text, place)
            if not gap:
                raise json.JSONDecodeError("Expecting ',' or ']'", text, len(text) - len(text[place:].lstrip()))
            place = gap.end()
        if extra := text[place + 1 :].lstrip():
            raise json.JSONDecodeError("Extra data", text, len(text) - len(extra))
    except json.JSONDecodeError as error:
        line = first._replace(number=first.number + error.lineno - 1)
        raise line.refusal(f"not valid JSON ({error.msg} at column {error.colno}).") from error
    except (ValueError, RecursionError) as error:
        raise line.refusal(_cause(error)) from error


def read_object(path: Path, reading: Reading, limit: int) -> dict[str, Any]:
    """Reads a file that holds one JSON object, such as a config."""
    first, pieces = first_piece(path, reading)
    text = whole_text(pieces, limit)
    values = list(itertools.islice(json_values(first, text), 2)) if first and text.lstrip().startswith("{") else []
    if len(values) != 1:
        raise UserError(f"{path} must hold one JSON object.")
    return values[0][1]


def _cause(error: Exception) -> str:
    return _TOO_DEEP if isinstance(error, RecursionError) else "the JSON holds too long a number."


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(limits.NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    raise RecursionError
