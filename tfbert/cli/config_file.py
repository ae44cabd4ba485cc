"""Reads flags' values from a YAML config, or from a recipe."""

import re
from pathlib import Path
from typing import Any

import click
import yaml
from click.core import ParameterSource

from tfbert import limits
from tfbert.cli.options import Decorator
from tfbert.errors import UserError, suggestion
from tfbert.readers.lines import read_text
from tfbert.storage import on_disk

_IS_RECIPE = "tfbert.is_recipe"


def recipes() -> dict[str, Path]:
    """The configs that ship with the package."""
    return {path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))}


def is_from_recipe(name: str) -> bool:
    """Whether a flag of the current command has its value from a config that ships with the package."""
    context = click.get_current_context()
    return context.meta.get(_IS_RECIPE, False) and context.get_parameter_source(name) is ParameterSource.DEFAULT_MAP


def config_option() -> Decorator:
    """Adds --config. Its keys are the command's flags."""

    def load(ctx: click.Context, _: click.Parameter, path: Path | None) -> None:
        if path:
            ctx.meta[_IS_RECIPE] = not path.is_file() and str(path) in recipes()
            ctx.default_map = _read_config(recipes()[str(path)] if ctx.meta[_IS_RECIPE] else on_disk(path), ctx)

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
    params = {str(param.name): param for param in ctx.command.params if isinstance(param, click.Option)}
    opposites = {flag[2:].replace("-", "_"): name for name, param in params.items() for flag in param.secondary_opts}
    values: dict[str, Any] = {}
    for key, node in _entries(path):
        where, name = f"{path}, line {key.start_mark.line + 1}", key.value.strip().lstrip("-").replace("-", "_")
        if negated := name in opposites:
            name = opposites[name]
        if name not in params or name == "config":
            hint = suggestion(name.lower().replace("_", "-"), [name.replace("_", "-") for name in params])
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
            converted = [param.type.convert(_spelt_out(item.value, param), param, ctx) for item in items]
        except click.BadParameter as error:
            raise UserError(f"{where}: {key.value}: {error.message}") from error
        values[name] = converted if param.multiple else not converted[0] if negated else converted[0]
    return values


def _entries(path: Path) -> list[tuple[yaml.ScalarNode, yaml.Node]]:
    try:
        root = yaml.compose(read_text(path, limits.CONFIG_CHARACTERS), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise UserError(f"{path}{where}: not valid YAML ({cause}).") from error
    except (yaml.YAMLError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error).partition("\n")[0]
        raise UserError(f"{path} is not valid YAML: {cause}.") from error
    if root is None or root.tag.endswith(":null"):
        return []
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in root.value):
        raise UserError(f"{path} must hold `flag: value` lines.")
    return root.value


def _spelt_out(text: str, param: click.Option) -> str:
    """1e6 and 100.0 are whole numbers too."""
    is_whole = re.fullmatch(r"\d{1,9}(\.\d{1,9})?([eE]\+?0?\d)?", text) and float(text).is_integer()
    return str(int(float(text))) if param.type is click.INT and is_whole else text
