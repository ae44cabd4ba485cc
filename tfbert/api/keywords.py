"""A command's flags as keywords. The command's own parser reads them, so both ways give the same settings."""

import contextlib
import logging
import numbers
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import click
import numpy as np

from tfbert.api.notebook import NotebookBar, in_notebook
from tfbert.cli import options, runtime
from tfbert.console import Progress, log, show_messages
from tfbert.distributed.launcher import launched_rank
from tfbert.errors import UserError, explain, suggestion


@contextlib.contextmanager
def like_a_command() -> Iterator[None]:
    """Sets the process up as a command does, unless the program has done so, and words errors for the user."""
    if "tensorflow" not in sys.modules:
        runtime.prepare_for_tensorflow()
    if not (log.handlers or log.level or log.isEnabledFor(logging.INFO)):
        show_messages(launched_rank() == 0)
    if in_notebook():
        Progress.notebook_bar = NotebookBar
    try:
        yield
    except click.ClickException as error:
        raise UserError(error.format_message()) from None
    except OSError as error:
        raise explain(error) from error


def stated_in(command: click.Command, arguments: list[str]) -> dict[str, Any]:
    with command.make_context(command.name, list(arguments)) as context:
        return options.stated(context.params)


def as_arguments(command: click.Command, keywords: Mapping[str, Any], without: tuple[str, ...] = ()) -> list[str]:
    """None leaves a flag out."""
    flags = {p.name: p for p in command.params if isinstance(p, click.Option) and p.name not in without}
    arguments = []
    for name, value in keywords.items():
        if name not in flags:
            raise UserError(f"There is no keyword {name!r} here.{suggestion(name, map(str, flags))}")
        if value is None:
            continue
        flag = flags[name]
        if not flag.is_flag:
            arguments += [f"{flag.opts[0]}={_spelt(name, one)}" for one in (value if flag.multiple else [value])]
        elif isinstance(value, bool | np.bool_):
            arguments += flag.opts[:1] if value else flag.secondary_opts[:1]
        else:
            raise UserError(f"{name} must be True or False, not {value!r}.")
    return arguments


def _spelt(name: str, value: Any) -> str:
    if name in ("tag_names", "matryoshka") and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise UserError(f"{name} must be a string, a path or a number, not {type(value).__name__}.")
    return str(int(float(value)) if float(value).is_integer() else float(value))
