"""Lets a command that is told to stop clear away what it has half written."""

import contextlib
import signal
import sys
from collections.abc import Iterator

from tfbert.distributed.launcher import launched_rank
from tfbert.distributed.signals import handling_signals
from tfbert.errors import Stopped


@contextlib.contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Within it, a signal unwinds the stack as Ctrl-C does. Only rank 0 writes, so the others just end."""
    received: list[signal.Signals] = []

    def interrupt(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        if len(received) == 1 or not sys.exception():  # A second signal must not cut the clearing short.
            raise KeyboardInterrupt

    try:
        with contextlib.nullcontext() if launched_rank() else handling_signals(interrupt):
            yield
    except BaseException:
        if not received or received[0] == signal.SIGINT:
            raise
        raise Stopped(f"Stopped by {received[0].name}. No file is left half written.", received[0]) from None
