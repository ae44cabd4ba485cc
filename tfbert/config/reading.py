"""The settings by which files are read, whatever the task."""

import codecs
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from tfbert.config.options import Role, Settings, option
from tfbert.errors import UserError

_ANY_FILES = ("evaluate", "export", "mine")  # The commands, besides training, that take these settings.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadingSettings(Settings):
    """The base of every task's settings."""

    run_defaults: ClassVar[Mapping[str, Any]] = {}  # Where a built-in task departs from the defaults of any run.

    encoding: str | None = option(
        None,
        "Of all the text files.  [default: as the text shows]",
        role=Role.READING,
        commands=_ANY_FILES,
        metavar="NAME",
    )
    skip_bad_records: bool = option(
        False,
        "Count a record that cannot be read, and go on.",
        role=Role.READING,
        commands=_ANY_FILES,
        flags="--skip-bad-records",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            sample = "a,\n+\\u"
            is_wide = codecs.lookup(self.encoding or "ascii").name.startswith(("utf-16", "utf-32"))
            is_known = is_wide or sample.encode().decode(self.encoding or "ascii") == sample
        except (LookupError, ValueError):
            is_known = False
        if not is_known:
            raise UserError(
                f"--encoding must be one such as windows-1251, mac-roman, cp850 or utf-16, not {self.encoding!r}."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableSettings(ReadingSettings):
    sheet: str | None = option(
        None,
        "Of an xlsx file.  [default: the one with a table]",
        role=Role.READING,
        commands=_ANY_FILES,
        metavar="NAME",
    )
    quoted_tsv: bool | None = option(
        None,
        "Whether quotes in TSV enclose cells, as in CSV.  [default: as the file shows]",
        role=Role.READING,
        commands=_ANY_FILES,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class FormatSettings(TableSettings):
    """How labelled files are told apart and checked."""

    format: str | None = option(
        None,
        "Such as table, prodigy, doccano or label-studio.  [default: as each file shows]",
        role=Role.READING,
        commands=_ANY_FILES,
        metavar="NAME",
    )
    ignore_columns: str | None = option(
        None,
        "Fields that look like a verdict, a label or spans, and mean nothing here: A,B.",
        role=Role.READING,
        commands=_ANY_FILES,
        metavar="NAMES",
    )
    check_data: bool = option(
        True,
        "Refuse files whose texts are ids or paths, whose classes are sentences or scores, or whose spans cut words.",
        role=Role.READING,
        commands=_ANY_FILES,
    )
    keep_unmarked: bool | None = option(
        None,
        "Whether doccano's texts without any mark were looked at, and so count.",
        role=Role.READING,
        commands=_ANY_FILES,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CorpusSettings(TableSettings):
    text_field: str = option(
        "text", "The field or column that holds a document.", commands=("evaluate", "export"), metavar="NAME"
    )
