"""Makes flags from the settings' dataclasses, and settings from the flags' values."""

import dataclasses
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from tfbert import config

S = TypeVar("S", bound=config.Settings)
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# Two ways to say one thing: a flag of one side also overrules the other side's keys in a config.
_ALTERNATIVES = (
    (("steps",), ("epochs",)),
    (("eval",), ("hold_out",)),
    (("warmup_steps",), ("warmup_ratio",)),
    (("init_from",), ("model", "vocab", "init")),
)


class Command(click.Command):
    """Lets a FILES flag take several values, as when the shell has expanded `--train data/*.txt`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        takes_files = {name for param in self.params if param.metavar == "FILES" for name in param.opts}
        argument_may_follow = args[:1] != [] and args[0].startswith("-")
        if argument_may_follow and any(isinstance(param, click.Argument) for param in self.params):
            return super().parse_args(ctx, args)
        spelt_out: list[str] = []
        for arg in args:
            if not arg.startswith("-") and len(spelt_out) > 1 and spelt_out[-2] in takes_files:
                spelt_out.append(spelt_out[-2])
            spelt_out.append(arg)
        return super().parse_args(ctx, spelt_out)


def options(*groups: type[config.Settings], without: Sequence[str] = (), **defaults: Any) -> Decorator:
    """Adds a flag for each field of the groups. `defaults` are shown in place of the fields' own."""
    fields = {field.name: field for group in groups for field in dataclasses.fields(group) if field.name not in without}

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for name, field in reversed(fields.items()):
            if field.metadata["option"].has_flag:
                command = _option(field, defaults.get(name, field.default))(command)
        return command

    return decorate


def _option(field: dataclasses.Field[Any], default: Any) -> Decorator:
    details, flag = field.metadata["option"], config.flag(field.name)
    kind = next(iter(typing.get_args(field.type)), field.type)  # str for `str | None` and for `Sequence[str]`.
    shows_default = default not in (None, "", ()) and "[default:" not in details.help
    common = {"default": default, "help": details.help, "show_default": shows_default}
    if kind is bool:
        return click.option(details.flags or f"{flag}/--no-{flag[2:]}", field.name, is_flag=True, **common)
    kind = click.Choice(details.choices) if details.choices else _number_or_word if details.word else kind
    return click.option(flag, type=kind, metavar=details.metavar, multiple=field.default == (), **common)


def _number_or_word(text: str) -> int | str:
    """The settings refuse any word but their own."""
    try:
        return int(text)
    except ValueError:
        return text


def stated(values: Mapping[str, Any]) -> dict[str, Any]:
    """Of all flags' values, those that the user gave, on the command line or in a config."""
    source = click.get_current_context().get_parameter_source
    overruled = {
        name
        for sides in _ALTERNATIVES
        for given, others in (sides, sides[::-1])
        if any(source(name) is ParameterSource.COMMANDLINE for name in given)
        for name in others
        if source(name) is ParameterSource.DEFAULT_MAP
    }
    return {name: values[name] for name in values.keys() - overruled if source(name) is not ParameterSource.DEFAULT}


def build(group: type[S], values: Mapping[str, Any]) -> S:
    """The settings of one group, from the values of all flags."""
    return group.pick(stated(values))
