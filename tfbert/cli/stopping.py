"""Lets a command that is told to stop clear away what it has half written."""

import contextlib
import signal
import sys
from collections.abc import Iterator

from tfbert.distributed.launcher import handling_signals
from tfbert.errors import Stopped


@contextlib.contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Within it, a signal unwinds the stack as Ctrl-C does. A rank that died at once would take rank 0 with it."""
    received: list[signal.Signals] = []

    def interrupt(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        if len(received) == 1 or not sys.exception():  # A second signal must not cut the clearing short.
            raise KeyboardInterrupt

    try:
        with handling_signals(interrupt):
            yield
    except BaseException:
        if not received or received[0] == signal.SIGINT:
            raise
        message = f"Stopped by {received[0].name}. No file is left half written."
        raise Stopped(message, received[0], on_all_ranks=True) from None
