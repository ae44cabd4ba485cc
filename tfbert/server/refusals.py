"""Requests that get an error for an answer, and the checks that all protocols share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_KINDS = {str: "a string", bool: "true or false", int: "a whole number", list: "a list"}


class Refusal(Exception):
    """Its message is for the client alone, since it may quote the request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def field(body: Mapping[str, Any], name: str, kind: type, default: Any = ..., status: int = 400) -> Any:
    """A field of a request. Without a default it is required."""
    value = body.get(name)
    if value is None and default is not ...:
        return default
    if type(value) is not kind:
        fault = "must be" if name in body else "is missing. Give"
        raise Refusal(status, f'"{name}" {fault} {_KINDS[kind]}.')
    return value


def as_strings(name: str, values: list[Any], status: int = 400) -> np.ndarray:
    for index, value in enumerate(values):
        if not isinstance(value, str | bytes):
            raise Refusal(status, f'Item {index} of "{name}" must be a string.')
    return np.array([value.encode() if isinstance(value, str) else value for value in values], object)
