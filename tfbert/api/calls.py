"""What a Python call shares with a command: its set-up, its errors, and its progress, which a notebook shows too."""

import contextlib
import html
import logging
import sys
import time
from collections.abc import Collection, Iterator
from typing import Any

from tfbert.commands.flags import Flags
from tfbert.commands.process import prepare_for_tensorflow, tune_tensorflow
from tfbert.config import JobSettings
from tfbert.console import Progress, log, show_messages
from tfbert.distributed.launcher import launched_rank
from tfbert.errors import explain


@contextlib.contextmanager
def like_a_command() -> Iterator[None]:
    """Sets the process up as a command does, unless the program has done so, and words errors for the user."""
    if "tensorflow" in sys.modules:
        tune_tensorflow()
    else:
        prepare_for_tensorflow()
    if not (log.handlers or log.level or log.isEnabledFor(logging.INFO)):
        show_messages(launched_rank() == 0)
    if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        Progress.notebook_bar = NotebookBar
    try:
        yield
    except OSError as error:
        raise explain(error) from error


def without_job(flags: Flags, others: Collection[str] = ()) -> Flags:
    """The flags that a call in this process alone takes."""
    return {name: setting for name, setting in flags.items() if name not in (*JobSettings.fields(), *others)}


class NotebookBar:
    """A progress bar for Jupyter and Colab that needs no widgets: one output, redrawn at most twice a second."""

    def __init__(self, label: str, total: int) -> None:
        from IPython.display import DisplayHandle

        self._label = label
        self._total = total
        self._drawn_at = 0.0
        self._handle: Any = DisplayHandle()

    def update(self, done: float, detail: str) -> None:
        if done < self._total and time.monotonic() - self._drawn_at < 0.5:
            return
        bar = f'<progress value="{done}" max="{self._total}"></progress>'
        forms = {
            "text/html": f"{html.escape(self._label)} {bar} {html.escape(detail)}",
            "text/plain": f"{self._label} {done / max(self._total, 1):.0%} {detail}",
        }
        (self._handle.update if self._drawn_at else self._handle.display)(forms, raw=True)
        self._drawn_at = time.monotonic()
