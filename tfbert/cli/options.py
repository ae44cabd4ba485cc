"""Makes click's options from settings, and gives a command the values of those that the user gave."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click
from click import shell_completion
from click.core import ParameterSource

from tfbert.config.options import Setting
from tfbert.errors import UserError, suggestion

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_PATHS = {"FILES", "FILE", "FILE.yaml", "DIR", "RUN", "RUN...", "MODEL"}


class Command(click.Command):
    """Lets a FILES flag take several values, as when the shell has expanded `--train data/*.txt`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        takes_files = {name for param in self.params if param.metavar == "FILES" for name in param.opts}
        argument_may_follow = bool(args) and args[0].startswith("-")
        if argument_may_follow and any(isinstance(param, click.Argument) for param in self.params):
            return super().parse_args(ctx, args)
        spelt_out: list[str] = []
        for arg in args:
            if not arg.startswith("-") and len(spelt_out) > 1 and spelt_out[-2] in takes_files:
                spelt_out.append(spelt_out[-2])
            spelt_out.append(arg)
        return super().parse_args(ctx, spelt_out)


def options(flags: Mapping[str, Setting]) -> Decorator:
    """Adds an option for each flag. The command gets those that are on its line as one argument, `given`."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_given(**values: Any) -> Any:
            given = given_in(click.get_current_context())
            others = {name: value for name, value in values.items() if name not in flags}
            return command(given={name: value for name, value in given.items() if name in flags}, **others)

        decorated: Callable[..., Any] = with_given
        for setting in reversed(list(flags.values())):
            decorated = _option(setting)(decorated)
        return decorated

    return decorate


def given_in(context: click.Context) -> dict[str, Any]:
    source = context.get_parameter_source
    return {name: value for name, value in context.params.items() if source(name) is ParameterSource.COMMANDLINE}


def parse(line: Sequence[str], allowed: Sequence[click.Command]) -> tuple[list[str], click.Command, dict[str, Any]]:
    """Reads the command of a cluster's job. Gives its words without `tfbert`, what they name, and its flags' values."""
    words = arguments = list(line[1:] if line[0] == "tfbert" else line)
    found: click.Command = click.Group(commands=allowed)
    while isinstance(found, click.Group):
        word, *arguments = arguments or [""]
        if word not in found.commands:
            hint = suggestion(word, found.commands)
            raise UserError(f"The job's command needs one of {', '.join(found.commands)} here, not {word!r}.{hint}")
        found = found.commands[word]
    # Without --help, whose text would be piped to the scheduler.
    return words, found, given_in(found.make_context(found.name, arguments, help_option_names=[]))


def _option(setting: Setting) -> Decorator:
    details = setting.option
    shows_default = setting.default not in (None, "", ()) and "[default:" not in details.help
    common = {"default": setting.default, "help": details.help, "show_default": shows_default}
    if setting.type is bool:
        return click.option("/".join(setting.spellings), setting.name, is_flag=True, **common)
    kind: Any = setting.type
    if details.choices:
        kind = click.Choice(details.choices)
    elif details.word:
        kind = _number_or_word
    return click.option(
        *setting.spellings, type=kind, metavar=details.metavar, multiple=setting.takes_several, **common
    )


def _number_or_word(text: str) -> int | str:
    """The settings refuse any word but their own."""
    try:
        return int(text)
    except ValueError:
        return text


class _PathText(click.types.StringParamType):
    """Text that is mostly a path, but may be a glob or a name on Hugging Face."""

    def shell_complete(self, ctx: Any, param: Any, incomplete: str) -> list[shell_completion.CompletionItem]:
        return [shell_completion.CompletionItem(incomplete, type="file")]


def complete_paths(command: click.Command) -> None:
    """Has the shell offer files for the values of a command, and of its subcommands, that may be paths."""
    for param in command.params:
        is_text = isinstance(param.type, click.types.StringParamType)
        if is_text and (param.metavar or param.human_readable_name) in _PATHS:
            param.type = _PathText()
    if isinstance(command, click.Group):
        for inner in command.commands.values():
            complete_paths(inner)
