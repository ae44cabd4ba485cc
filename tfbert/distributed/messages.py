"""Python values as bytes, for other ranks. Reading them imports nothing, and calls nothing that they name.

A message is JSON, followed by the content of its arrays and byte strings. In the JSON, whatever is not None, a truth
value, a number or a string is a list that begins with its kind.
"""

import collections
import dataclasses
import datetime
import decimal
import enum
import json
import sys
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfbert.errors import TfbertError, UserError

_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
# These are read back from their `str`. A Parquet file's cells bring most of them. A datetime is also a date.
_TEXTS: dict[str, tuple[type, Callable[[str], Any]]] = {
    "path": (Path, Path),
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "uuid": (uuid.UUID, uuid.UUID),
}


def encode(value: Any) -> bytes:
    body = bytearray()
    head = json.dumps(_to_json(value, body), separators=(",", ":"))
    return b"".join([head.encode(), b"\n", body])


def decode(message: bytes) -> Any:
    end = message.index(b"\n")
    return _from_json(json.loads(message[:end]), memoryview(message)[end + 1 :])


def _to_json(value: Any, body: bytearray) -> Any:
    """The value as JSON can hold it. The content of its arrays and byte strings is appended to `body`."""

    def each(items: Any) -> list[Any]:
        return [_to_json(item, body) for item in items]

    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _SEQUENCES.values():
        return [kind.__name__, each(value)]
    if isinstance(value, np.ndarray | np.generic):
        content = each(value.flat) if value.dtype == object else _to_json(np.asarray(value).tobytes(), body)
        return ["array" if isinstance(value, np.ndarray) else "scalar", _name_of_dtype(value), value.shape, content]
    if isinstance(value, bytes):
        body += value
        return ["bytes", len(body) - len(value), len(body)]
    if isinstance(value, Mapping):
        return ["counter" if kind is collections.Counter else "dict", each(value), each(value.values())]
    if isinstance(value, datetime.timedelta):
        return ["timedelta", value.days, value.seconds, value.microseconds]
    for name, (known, _) in _TEXTS.items():
        if isinstance(value, known):
            return [name, str(value)]
    return ["object", kind.__module__, kind.__qualname__, each(_parts_of(value))]


def _from_json(content: Any, body: memoryview) -> Any:
    def each(items: list[Any]) -> list[Any]:
        return [_from_json(item, body) for item in items]

    if not isinstance(content, list):
        return content
    match content:
        case [kind, items] if kind in _SEQUENCES:
            return _SEQUENCES[kind](each(items))
        case ["array", "|O", shape, items]:
            return np.fromiter(each(items), object).reshape(shape)
        case ["array", dtype, shape, ["bytes", start, stop]]:
            return np.frombuffer(body[start:stop], dtype).reshape(shape).copy()
        case ["scalar", *array]:
            return _from_json(["array", *array], body)[()]
        case ["bytes", start, stop]:
            return bytes(body[start:stop])
        case ["dict", keys, values]:
            return dict(zip(each(keys), each(values), strict=True))
        case ["counter", *items]:
            return collections.Counter(_from_json(["dict", *items], body))
        case ["timedelta", *parts]:
            return datetime.timedelta(*parts)
        case [kind, text] if kind in _TEXTS:
            return _TEXTS[kind][1](text)
        case ["object", module, name, parts]:
            return _assembled(_loaded_class(module, name), each(parts))
    raise TfbertError("Another rank has sent what this one cannot read. Install the same tfbert on every host.")


def _name_of_dtype(value: np.ndarray | np.generic) -> str:
    if value.dtype.names:
        raise _cannot_send("structured array")
    return value.dtype.name if value.dtype.kind == "V" else value.dtype.str  # NumPy knows bfloat16 only by name.


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, enum.Enum):
        return [value.name]
    if isinstance(value, TfbertError):
        return [str(value)]
    if isinstance(value, str):
        return [str.__str__(value), vars(value)]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    raise _cannot_send(type(value).__name__)


def _assembled(kind: type, parts: list[Any]) -> Any:
    """The reverse of `_parts_of`. No constructor of the class's own runs."""
    if issubclass(kind, tuple) and len(getattr(kind, "_fields", ())) == len(parts):
        return tuple.__new__(kind, parts)
    if issubclass(kind, enum.Enum):
        return kind.__members__[parts[0]]
    if issubclass(kind, TfbertError):
        return TfbertError.__new__(kind, *parts)
    if issubclass(kind, str):
        text = str.__new__(kind, parts[0])
        vars(text).update(parts[1])
        return text
    if dataclasses.is_dataclass(kind):
        record = object.__new__(kind)
        for field, part in zip(dataclasses.fields(kind), parts, strict=True):
            object.__setattr__(record, field.name, part)
        return record
    raise _cannot_send(kind.__name__)


def _loaded_class(module: str, name: str) -> type:
    found: Any = sys.modules.get(module)
    for word in name.split("."):
        found = getattr(found, "__dict__", {}).get(word)
    if not isinstance(found, type):
        raise UserError(f"Workers cannot exchange a {name}. Define it at the top of a module that all of them import.")
    return found


def _cannot_send(name: str) -> UserError:
    return UserError(
        f"Workers cannot exchange a {name}. Use numbers, strings and NumPy arrays, in lists, tuples, dicts, "
        "NamedTuples or dataclasses."
    )
