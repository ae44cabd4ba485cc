"""What a setting is: a field of a frozen dataclass, with its help and its bounds."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tfbert.errors import UserError, suggestion


@dataclasses.dataclass(frozen=True)
class Option:
    """What is known of a setting besides its name, type and default."""

    help: str
    metavar: str | None = None
    choices: Sequence[str] = ()
    minimum: float | None = None
    maximum: float | None = None
    word: str | None = None  # Allowed in place of a number.
    flags: str | None = None  # Where it is not the field's name.
    # True where the value may change when a run resumes: it does not decide the result, or only its content does.
    free: bool = False
    reading: bool = False  # It says how to read the files at hand, so a model does not remember it.
    has_flag: bool = True  # False where it only tells a new run from one that began under another default.


def option(default: Any, help: str, **details: Any) -> Any:
    return dataclasses.field(default=default, metadata={"option": Option(help, **details)})


def reading_option(default: Any, help: str, **details: Any) -> Any:
    return option(default, help, free=True, reading=True, **details)


def reading_defaults(group: Any) -> dict[str, Any]:
    """Those of a group's settings that say how to read files."""
    return {field.name: field.default for field in dataclasses.fields(group) if field.metadata["option"].reading}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each field against its `Option`, and remembers which were given."""

    def __new__(cls, *_: Any, **given: Any) -> Self:
        left_open = {name for name, value in given.items() if value is None and getattr(cls, name, None) is None}
        vars(settings := super().__new__(cls))["_given"] = {name: given[name] for name in given.keys() - left_open}
        return settings

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            details, value, name = field.metadata["option"], getattr(self, field.name), flag(field.name)
            if value is None or value == details.word:
                continue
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

    def decisive(self) -> dict[str, Any]:
        """The values that make a run this run and no other."""
        fields = [field for field in dataclasses.fields(self) if not field.metadata["option"].free]
        return {field.name: getattr(self, field.name) for field in fields}

    def was_given(self, name: str) -> bool:
        return name in vars(self)["_given"]

    def was_changed(self, name: str) -> bool:
        """Whether it was given, and as something other than its field's default."""
        return self.was_given(name) and getattr(self, name) != getattr(type(self), name)

    @classmethod
    def names(cls) -> set[str]:
        return {field.name for field in dataclasses.fields(cls)}

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """From those of the values that belong to this group."""
        return cls(**{name: values[name] for name in cls.names() & values.keys()})

    def with_values(self, **values: Any) -> Self:
        """As `dataclasses.replace`, after which every field would count as given."""
        settings = dataclasses.replace(self, **values)
        vars(settings)["_given"] = vars(self)["_given"] | values
        return settings

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """What was not given takes these defaults, rather than the fields' own or any earlier ones."""
        if not self.names() & defaults.keys():
            return self
        given = vars(self)["_given"]
        settings = self.pick({**defaults, **given})
        vars(settings)["_given"] = given
        return settings
