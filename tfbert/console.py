"""Messages and progress on standard error: a bar on a terminal or in a notebook, plain lines elsewhere."""

import contextlib
import datetime
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

from tfbert import urls

log = logging.getLogger("tfbert")
CONTROL_CODES = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # Also those that reverse text.


def printable(text: str) -> str:
    """Users' text on one line, with what would steer a terminal spelt out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def tell(message: str) -> None:
    """Writes a line to standard error. If that has no reader any more, a run must still get to save."""
    message = CONTROL_CODES.sub(lambda code: printable(code[0]), urls.as_urls(message))
    with contextlib.suppress(OSError):
        # Looked up each time, because a live bar swaps sys.stderr in order to print above itself.
        sys.stderr.write(f"{message}\n")  # One write: mpirun tags each.
        sys.stderr.flush()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tell(f"{prefix}{record.getMessage()}")


def show_messages(enabled: bool) -> None:
    """Sends the package's log to standard error, or nowhere (for ranks other than 0)."""
    log.handlers = [_Handler() if enabled else logging.NullHandler()]
    log.setLevel(logging.INFO if enabled else logging.CRITICAL)
    log.propagate = False


@contextlib.contextmanager
def showing_details(enabled: bool) -> Iterator[None]:
    """Shows the messages of the level DEBUG too, if `enabled` and if messages are shown at all."""
    raised = enabled and log.level == logging.INFO
    if raised:
        log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        if raised and log.level == logging.DEBUG:
            log.setLevel(logging.INFO)


@contextlib.contextmanager
def recording() -> Iterator[list[tuple[int, str]]]:
    """Lists the log's messages with their levels, also those that are not shown."""
    messages = []
    own_level = log.level
    shown_from = log.getEffectiveLevel()

    def record(entry: logging.LogRecord) -> bool:
        messages.append((entry.levelno, entry.getMessage()))
        return entry.levelno >= shown_from

    log.addFilter(record)
    log.setLevel(min(shown_from, logging.INFO))
    try:
        yield messages
    finally:
        log.setLevel(own_level)
        log.removeFilter(record)


def clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def table(rows: list[list[str]]) -> str:
    """The rows as text, in right-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


class Progress:
    """Progress towards `total`. Without a terminal it logs a line at most every `interval` seconds."""

    notebook_bar: ClassVar[Callable[[str, int], Any] | None] = None  # Set where the program runs in a notebook.

    def __init__(self, label: str, total: int, done: int = 0, interval: float = 10) -> None:
        from rich import progress
        from rich.console import Console

        self._label = label
        self._total = total
        self._interval = interval
        is_shown = log.isEnabledFor(logging.INFO)
        self._last_line = time.monotonic()
        self._pace_from: tuple[float, float] | None = None
        self._bar = progress.Progress(
            progress.TextColumn(label, markup=False),
            progress.BarColumn(bar_width=12),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            redirect_stdout=False,
            refresh_per_second=2,
            disable=not (sys.stderr.isatty() and is_shown),
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        self._cell = Progress.notebook_bar(label, total) if Progress.notebook_bar and is_shown else None

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, done: float, detail: str = "", force_line: bool = False) -> None:
        now = time.monotonic()
        # The pace is taken from the first update on, which leaves start-up time out of the estimate.
        self._pace_from = self._pace_from or (now, done)
        since, done_then = self._pace_from
        if done_then < done < self._total:
            seconds_left = (now - since) / (done - done_then) * (self._total - done)
            detail = f"{detail}  {clock(seconds_left)} left".lstrip()
        if self._cell:
            self._cell.update(done, detail)
        elif not self._bar.disable:
            self._bar.update(self._task, completed=done, description=detail)
        elif force_line or now - self._last_line >= self._interval:
            self._last_line = now
            log.info(f"{self._label} {done / max(self._total, 1):4.0%}  {detail}".rstrip())
