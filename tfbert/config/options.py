"""What a setting is: a field of a frozen dataclass, with its help, its bounds and the commands that take it."""

import dataclasses
import enum
import functools
import math
import numbers
import os
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from tfbert.errors import UserError, suggestion

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "off", "0"), False)
_type_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


class Role(enum.Enum):
    """What a setting decides. A run resumes only if all but its `FREE` settings are unchanged."""

    RESULT = "It decides the result, and perhaps the prepared rows. `evaluate` takes it over from the model's run."
    READING = "It says how to read the files at hand, so `evaluate` does not take it over."
    LOSS = "It decides what is learnt, but no prepared row and no score."
    FREE = "It does not decide the result, or only the content of the file that it names does."


@dataclasses.dataclass(frozen=True)
class Option:
    """What is known of a setting besides its name, type and default."""

    help: str
    role: Role = Role.RESULT
    commands: Sequence[str] = ()  # For a setting of training: the other commands that take it, such as "evaluate".
    in_training: bool = True  # Whether the commands that train have it as a flag.
    metavar: str | None = None
    choices: Sequence[str] = ()
    minimum: float | None = None
    maximum: float | None = None
    word: str | None = None  # A word that is allowed in place of a number.
    flags: str | None = None  # The flag's spelling, where it is not `--name/--no-name`.


def option(default: Any, help: str, **details: Any) -> Any:
    """A field of a `Settings` class. The `details` are those of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(help, **details)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Setting(typing.NamedTuple):
    """One field of a `Settings` class."""

    name: str
    type: type  # str, int, float or bool. For a list of values, that of each.
    default: Any
    option: Option

    @property
    def takes_several(self) -> bool:
        return self.default == ()

    @property
    def has_commas(self) -> bool:
        """Whether its one value is a list with commas, for which a config or a program may give a list."""
        return self.option.metavar in ("NAMES", "SIZES", "WEIGHTS")

    @property
    def spellings(self) -> list[str]:
        """Its flag, and for a switch that has one, the flag that turns it off."""
        if self.type is not bool:
            return [flag(self.name)]
        return self.option.flags.split("/") if self.option.flags else [flag(self.name), flag(f"no_{self.name}")]

    def check(self, value: Any) -> None:
        """Refuses a value outside the setting's choices or bounds."""
        details = self.option
        name = flag(self.name)
        if value is None or value == details.word:
            return
        if details.word and isinstance(value, str):
            raise UserError(f"{name} must be a whole number or {details.word}, not {value!r}.")
        if details.choices and value not in details.choices:
            hint = suggestion(str(value), details.choices)
            raise UserError(f"{name} must be one of {', '.join(details.choices)}, not {value!r}.{hint}")
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{name} must be a finite number, not {value}.")
        if details.minimum is not None and value < details.minimum:
            raise UserError(f"{name} must be at least {details.minimum}, not {value}.")
        if details.maximum is not None and value > details.maximum:
            raise UserError(f"{name} must be at most {details.maximum}, not {value}.")

    def parse(self, text: str) -> Any:
        """One value from its text. 1e6 and 100.0 are whole numbers too."""
        if self.type is str or text == self.option.word:
            return text
        try:
            if self.type is bool:
                return _BOOLEANS[text.strip().lower()]
            number = float(text)
            if self.type is float:
                return number
            if number.is_integer():
                return int(text) if text.isdecimal() else int(number)
        except (KeyError, ValueError):
            pass
        wanted = {int: "integer", float: "number", bool: "truth value"}[self.type]
        alternative = f" It must be a whole number or {self.option.word}." if self.option.word else ""
        raise UserError(f"{text!r} is not a valid {wanted}.{alternative}")

    def convert(self, value: Any) -> Any:
        """One value from what a Python program has given."""
        if self.type is bool:
            if str(value) not in ("True", "False") or isinstance(value, str):  # NumPy's booleans pass too.
                raise UserError(f"{self.name} must be True or False, not {value!r}.")
            return bool(value)
        if self.has_commas and isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        if isinstance(value, bool) or not isinstance(value, str | os.PathLike | numbers.Real):
            raise UserError(f"{self.name} must be a string, a path or a number, not {type(value).__name__}.")
        if isinstance(value, numbers.Real):
            value = str(int(float(value))) if float(value).is_integer() else str(float(value))
        try:
            return self.parse(os.fspath(value))
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings, each checked against its `Option`."""

    def __new__(cls, **keywords: Any) -> Self:
        settings = super().__new__(cls)
        vars(settings)["_keywords"] = frozenset(keywords)
        return settings

    def __post_init__(self) -> None:
        for setting in self.fields().values():
            setting.check(getattr(self, setting.name))

    @property
    def given(self) -> dict[str, Any]:
        """The values that the group was made with. In a run they overrule the defaults of the task and the model."""
        return {name: value for name, value in self.values().items() if name in vars(self)["_keywords"]}

    def values(self, *roles: Role) -> dict[str, Any]:
        """Those of the settings that have one of the roles, or without any, of all."""
        wanted = roles or tuple(Role)
        return {name: getattr(self, name) for name, setting in self.fields().items() if setting.option.role in wanted}

    @classmethod
    def fields(cls) -> dict[str, Setting]:
        found = {}
        types = _type_hints(cls)
        for field in dataclasses.fields(cls):
            # It is str for `str | None` and for `Sequence[str]`.
            inner_types: Any = typing.get_args(types[field.name]) or [types[field.name]]
            found[field.name] = Setting(field.name, inner_types[0], field.default, field.metadata["option"])
        return found

    @classmethod
    def field_defaults(cls) -> dict[str, Any]:
        return {name: setting.default for name, setting in cls.fields().items()}

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """The group, made from those of the values that belong to it."""
        return cls(**{name: values[name] for name in cls.fields() if name in values})
