"""Reads the YAML file or the recipe that --config names."""

from pathlib import Path
from typing import Any

import yaml

from tfbert import limits
from tfbert.commands.flags import Flags, Given
from tfbert.config import flag
from tfbert.config.options import Setting
from tfbert.config.phases import PHASE_SETTINGS, make_phases
from tfbert.errors import UserError, suggestion
from tfbert.readers.lines import read_text
from tfbert.run.request import Request
from tfbert.storage import on_disk

Entries = list[tuple[yaml.ScalarNode, yaml.Node]]

# Two ways to say one thing: a flag of one side also overrules the other side's keys in a config.
_ALTERNATIVES = (
    ({"steps"}, {"epochs"}),
    ({"eval"}, {"hold_out"}),
    ({"warmup_steps"}, {"warmup_ratio"}),
    ({"init_from"}, {"model", "vocab", "init"}),
)


def recipes() -> dict[str, Path]:
    """The configs that ship with the package."""
    return {path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))}


def with_config(flags: Flags, given: Given) -> Request:
    """A run's flags, over the values in the file or the recipe that --config names."""
    given = dict(given)
    name = given.pop("config", None)
    if not name:
        return Request(given)
    is_recipe = name in recipes() and not Path(name).is_file()
    path = recipes()[name] if is_recipe else on_disk(name)
    values = _values(_entries(_document(path), path), path, flags)
    listed = values.pop("phases", ())
    for one, other in _ALTERNATIVES:
        for side, overruled in ((one, other), (other, one)):
            if side & given.keys():
                values = {key: value for key, value in values.items() if key not in overruled}
    if not listed:
        return Request(values | given)
    phases = make_phases(values | given, listed)
    return Request(phases[-1].given, tuple(phases))


def _values(entries: Entries, path: Path, flags: Flags, of_phase: bool = False) -> dict[str, Any]:
    """Values stay text until their flag reads them, so `1e-4` is a number and a folder named `007` is not."""
    by_key = {flag(name): setting for name, setting in flags.items() if name != "config"}
    opposites = {spelling: setting for setting in by_key.values() for spelling in setting.spellings[1:]}
    values: dict[str, Any] = {}
    for key, node in entries:
        where = f"{path}, line {key.start_mark.line + 1}"
        spelling = flag(key.value.strip().lstrip("-"))
        setting = by_key.get(spelling) or opposites.get(spelling)
        if not setting and spelling != "--phases":
            hint = suggestion(spelling[2:].lower(), [*(known[2:] for known in by_key), "phases"])
            hint = " Within {...}, put a list in brackets, as in [3, 1]." if key.value[:1].isdigit() else hint
            raise UserError(f"{where}: there is no setting {key.value!r}.{hint}")
        name = setting.name if setting else "phases"
        if name in values:
            raise UserError(f"{where}: {key.value} is set twice.")
        if of_phase and name not in PHASE_SETTINGS:
            raise UserError(f"{where}: {key.value} cannot change between phases. Give it outside them.")
        if node.tag.endswith(":null"):
            continue
        if not setting:
            values[name] = _phases(node, path, flags, where)
            continue
        value = _value(node, setting, f"{where}: {key.value}")
        values[name] = not value if spelling in opposites else value
    return values


def _value(node: yaml.Node, setting: Setting, where: str) -> Any:
    takes_list = setting.takes_several or setting.has_commas
    items = node.value if takes_list and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise UserError(f"{where} takes {'a list of values' if takes_list else 'one value'}.")
    texts = [item.value for item in items]
    try:
        value = tuple(map(setting.parse, texts)) if setting.takes_several else setting.parse(",".join(texts))
        setting.check(value)
    except UserError as error:
        raise UserError(f"{where}: {error}") from error
    return value


def _phases(node: yaml.Node, path: Path, flags: Flags, where: str) -> list[dict[str, Any]]:
    if "mix" not in flags:
        raise UserError(f"{where}: only `tfbert pretrain` has phases.")
    if not isinstance(node, yaml.SequenceNode) or not all(isinstance(item, yaml.MappingNode) for item in node.value):
        raise UserError(f"{where}: phases takes a list, with items such as `- {{steps: 100, max-length: 128}}`.")
    if len(node.value) > limits.PHASES:
        raise UserError(f"{where}: a run has at most {limits.PHASES} phases.")
    return [_values(_entries(item, path), path, flags, of_phase=True) for item in node.value]


def _document(path: Path) -> yaml.Node | None:
    try:
        return yaml.compose(read_text(path, limits.CONFIG_CHARACTERS), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise UserError(f"{path}{where}: not valid YAML ({cause}).") from error
    except (yaml.YAMLError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error).partition("\n")[0]
        raise UserError(f"{path} is not valid YAML: {cause}.") from error


def _entries(root: yaml.Node | None, path: Path) -> Entries:
    if root is None or root.tag.endswith(":null"):
        return []
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in root.value):
        raise UserError(f"{path} must hold `flag: value` lines.")
    return root.value
