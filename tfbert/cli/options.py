"""Makes flags from the settings' dataclasses, and reads their values from a YAML config."""

import dataclasses
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import yaml
from click.core import ParameterSource

from tfbert import config
from tfbert.errors import UserError, suggestion

S = TypeVar("S", bound=config.Settings)
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# Two ways to say one thing: a flag of one side also overrules the other side's keys in a config.
_ALTERNATIVES = ((("steps",), ("epochs",)), (("init_from",), ("model", "vocab", "init")))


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
    """Adds a flag for each field of the groups. `defaults` overrule the fields' own."""
    fields = {field.name: field for group in groups for field in dataclasses.fields(group) if field.name not in without}

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for name, field in reversed(fields.items()):
            command = _option(field, defaults.get(name, field.default))(command)
        return command

    return decorate


def _option(field: dataclasses.Field[Any], default: Any) -> Decorator:
    details, flag = field.metadata["option"], config.flag(field.name)
    kind = next(iter(typing.get_args(field.type)), field.type)  # str for `str | None` and for `Sequence[str]`.
    common = {"default": default, "help": details.help, "show_default": default not in (None, "", ())}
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


def build(group: type[S], values: Mapping[str, Any]) -> S:
    """The settings of one group, from the values of all flags."""
    source = click.get_current_context().get_parameter_source
    overruled = {
        name
        for sides in _ALTERNATIVES
        for given, others in (sides, sides[::-1])
        if any(source(name) is ParameterSource.COMMANDLINE for name in given)
        for name in others
        if source(name) is ParameterSource.DEFAULT_MAP
    }
    names = {field.name for field in dataclasses.fields(group)} - overruled
    return group(**{name: value for name, value in values.items() if name in names})


def given(values: Mapping[str, Any], *without: type[config.Settings]) -> dict[str, Any]:
    """The values that the user stated, apart from those of some groups."""
    source = click.get_current_context().get_parameter_source
    names = values.keys() - {field.name for group in without for field in dataclasses.fields(group)}
    return {name: values[name] for name in names if source(name) is not ParameterSource.DEFAULT}


def recipes() -> dict[str, Path]:
    """The configs that ship with the package."""
    return {path.stem: path for path in sorted((Path(config.__file__).parent / "recipes").glob("*.yaml"))}


def config_option() -> Decorator:
    """Adds --config. Its keys are the command's flags."""

    def load(ctx: click.Context, _: click.Parameter, path: Path | None) -> None:
        if path:
            ctx.default_map = _read_config(path if path.is_file() else recipes().get(str(path), path), ctx)

    return click.option(
        "--config",
        type=click.Path(path_type=Path),
        metavar="FILE.yaml",
        callback=load,
        is_eager=True,
        expose_value=False,
        help="Holds any of these flags, as `learning-rate: 1e-4`. A flag wins over the file. Or a recipe's name.",
    )


def _read_config(path: Path, ctx: click.Context) -> dict[str, Any]:
    """Values stay text until their flag's type reads them, so `1e-4` is a number and a folder named `007` is not."""
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold `flag: value` lines.")
    params = {str(param.name): param for param in ctx.command.params if isinstance(param, click.Option)}
    opposites = {flag[2:].replace("-", "_"): name for name, param in params.items() for flag in param.secondary_opts}
    values: dict[str, Any] = {}
    for key, node in root.value if root else ():
        where, name = f"{path}, line {key.start_mark.line + 1}", str(key.value).lstrip("-").replace("-", "_")
        if negated := name in opposites:
            name = opposites[name]
        if name not in params or name == "config":
            hint = suggestion(name.replace("_", "-"), [name.replace("_", "-") for name in params])
            raise UserError(f"{where}: there is no setting {key.value!r}.{hint}")
        if name in values:
            raise UserError(f"{where}: {key.value} is set twice.")
        if node.tag.endswith(":null"):
            continue
        param = params[name]
        items = node.value if param.multiple and isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UserError(f"{where}: {key.value} takes {'a list of values' if param.multiple else 'one value'}.")
        try:
            converted = [param.type.convert(item.value, param, ctx) for item in items]
        except click.BadParameter as error:
            raise UserError(f"{where}: {key.value}: {error.message}") from error
        values[name] = converted if param.multiple else not converted[0] if negated else converted[0]
    return values
