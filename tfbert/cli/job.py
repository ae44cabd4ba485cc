"""A command as a rank of a job: how it joins that, prints its results, and stops when it is told to."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

import click

from tfbert import console
from tfbert.commands.process import connect_for, start_workers
from tfbert.config import JobSettings
from tfbert.distributed import Communicator
from tfbert.distributed.launcher import handling_signals
from tfbert.errors import Stopped


def arguments() -> list[str]:
    """Those of the running command, which --workers repeats for each rank."""
    return click.get_current_context().obj


def join(job: JobSettings) -> Communicator:
    start_workers(job, arguments())
    ranks = connect_for(job)
    if ranks.size == 1:  # It was told to work alone, so it speaks for itself.
        os.environ.pop("TF_CONFIG", None)
    console.show_messages(ranks.rank == 0)
    return ranks


def print_json(result: Any) -> None:
    """Prints one line on standard output. Text stays readable where the stream can carry it."""
    readable = json.dumps(result, ensure_ascii=False)
    fits = readable.encode(sys.stdout.encoding or "ascii", "replace") == readable.encode("utf-8", "surrogatepass")
    print(readable if fits and not console.CONTROL_CODES.search(readable) else json.dumps(result), flush=True)


@contextlib.contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Within it, a signal unwinds the stack as Ctrl-C does, so that what is half written is cleared away."""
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
