"""What is particular to a task from outside tfbert: its code, which may be edited between runs, and its settings."""

import inspect
import marshal
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from tfbert import files
from tfbert.config import Role, Settings

_PLAIN = (str, int, float, tuple, list, dict)


def own_settings(settings: Settings) -> dict[str, Any]:
    """The settings that an outside class has added, as far as they decide the result."""
    added = {name for kind in _outside_classes(settings) for name in inspect.get_annotations(kind)}
    return {name: value for name, value in settings.values(Role.RESULT).items() if name in added}


def code_identity(task: Any) -> dict[str, str]:
    """An outside task's entry in a run's identity. Another Python compiles otherwise, so it has another key."""
    key = f"task's code (as Python {sys.version_info.major}.{sys.version_info.minor} compiles it)"
    return {key: code_of(task)} if _outside_classes(task) else {}


def code_of(task: Any) -> str:
    """A digest of a task's name, its outside classes, and the classes, functions and constants that those name.

    Names are followed within the classes' own packages. Moving code or changing a comment changes nothing.
    """
    waiting: list[Any] = _outside_classes(task)
    packages = {_package(kind) for kind in waiting}
    seen = set()
    parts = [task.name]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        if isinstance(value, _PLAIN):
            parts.append(_as_text(value))
        elif isinstance(value, classmethod | staticmethod):
            waiting.append(value.__func__)
        elif isinstance(value, property):
            waiting.append(value.fget)
        elif inspect.isclass(value) and _package(value) in packages:
            seen.add(id(value))
            waiting += [*value.__bases__, *(one for name, one in vars(value).items() if not _is_made_by_python(name))]
        elif inspect.isfunction(value) and _package(value) in packages:
            seen.add(id(value))
            parts.append(marshal.dumps(_without_place(value.__code__), 2).hex())
            waiting += [value.__globals__.get(name) for name in _names(value.__code__)]
    return files.digest(parts)


def _outside_classes(instance: object) -> list[type]:
    return [kind for kind in type(instance).__mro__ if _package(kind) not in ("tfbert", "builtins")]


def _package(defined: Any) -> str:
    return str(defined.__module__).partition(".")[0]


def _is_made_by_python(name: str) -> bool:
    return name.startswith("__") and name not in ("__init__", "__call__")


def _as_text(value: Any) -> str:
    """Plain data as text. Other objects inside it count by their type alone, as their repr may hold an address."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_text, value))}]"
    return repr(value) if isinstance(value, _PLAIN) else type(value).__name__


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _without_place(code: CodeType) -> CodeType:
    constants = tuple(_without_place(one) if inspect.iscode(one) else one for one in code.co_consts)
    return code.replace(co_filename="", co_firstlineno=1, co_linetable=b"", co_consts=constants)
