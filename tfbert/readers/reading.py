"""What becomes of bad records, and of what a reader has to tell."""

import collections
import contextlib
import copy
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tfbert.config import ReadingSettings
from tfbert.console import log
from tfbert.errors import BadRecord, UserError
from tfbert.migrations import Rules
from tfbert.readers.skimming import Count

A = TypeVar("A")
B = TypeVar("B")
SKIPPED = "bad records skipped"
_TOLD_OF_A_KIND = 10
_LOOK_AHEAD = 100


class Reading:
    """A command's reading of its files, which skips or refuses bad records and tells the user what it finds.

    All passes over the files share one, so that nothing is told twice. The counts are over all of them.

    Attributes:
        skipped: How many bad records there were.
        left_out: How many sound records a format's rules have left out, by the reason.
        formats: The names of the files' formats.
        count_plain: If it is set, a table's plain rows may go to it in bulk, and are then not among the items.
    """

    keeps_places = False  # Whether a table's empty rows and repeated headers are records too.

    def __init__(
        self, settings: ReadingSettings | None = None, quiet: bool = False, rules: Rules | None = None
    ) -> None:
        self.settings = settings or ReadingSettings()
        self.has_flags = settings is not None  # None are for a config or a vocabulary.
        self.rules = rules or Rules()
        self.skipped = 0
        self.left_out = collections.Counter[str]()
        self.formats: list[str] = []
        self.count_plain: Count | None = None
        self._quiet = quiet
        self._told: dict[str, str] = {}  # Each message's kind.

    def tell(self, kind: str, message: str, level: int = logging.INFO) -> None:
        """Logs a message, unless it has been told before, or enough of its kind have."""
        left = _TOLD_OF_A_KIND - list(self._told.values()).count(kind)
        if message not in self._told and left and not self._quiet:
            self._told[message] = kind
            log.log(level, message + (" No more of this kind will be shown." if left == 1 else ""))

    def warn(self, kind: str, message: str) -> None:
        self.tell(kind, message, logging.WARNING)

    def skip(self, error: BadRecord) -> None:
        """Counts a bad record, or raises its error."""
        if not self.settings.skip_bad_records:
            raise UserError(f"{error} --skip-bad-records would count it and go on.") from error
        self.skipped += 1
        self.warn("skipped", f"Skipped {error}")

    @property
    def checks_data(self) -> bool:
        """Whether files are checked as a whole, as labelled ones are by default."""
        return getattr(self.settings, "check_data", False) and self.rules.reads_by_format

    def doubt(self, problem: str) -> None:
        """Stops at a problem that shows only in a file as a whole, unless the user vouches for the data."""
        if self.checks_data:
            raise UserError(f"{problem} If the data is as you mean it, give --no-check-data.")

    def tell_total(self) -> None:
        """Logs how many records were skipped, at the end of a command that makes one pass."""
        if self.skipped:
            log.warning(f"{self.skipped:,} {SKIPPED}.")

    def sift(self, convert: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
        """Converts each item, and hands one that raises BadRecord to `skip`."""
        items = iter(items)
        for number, item in enumerate(items):
            try:
                converted = convert(item)
            except BadRecord as error:
                # If the first is bad and so are those after it, to suggest skipping would be no help.
                if number == 0 and not self.settings.skip_bad_records and not _any_is_sound(convert, items):
                    raise UserError(str(error)) from error
                self.skip(error)
            else:
                yield converted

    def quiet(self) -> "Reading":
        """A new reading with the same settings and rules, for a look at a file of which nothing is told."""
        return Reading(self.settings, quiet=True, rules=self.rules)

    def aside(self) -> "Reading":
        """A copy for a pass in the middle of another, which must not add to that one's count."""
        other = copy.copy(self)
        other.left_out = collections.Counter()
        other.count_plain = None
        return other


def _any_is_sound(convert: Callable[[A], object], items: Iterator[A]) -> bool:
    with contextlib.suppress(UserError):
        for item in itertools.islice(items, _LOOK_AHEAD):
            with contextlib.suppress(BadRecord):
                convert(item)
                return True
    return False
