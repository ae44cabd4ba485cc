"""Ends a rank that has waited too long for the others. No back end does that in every case."""

import contextlib
import os
import threading
import time
from typing import NoReturn

from tfbert.errors import PeerLost

START_SECONDS = 120  # The least that ranks are given to find each other: some read TensorFlow from a cold disk.


class Watchdog:
    def __init__(self, rank: int, seconds: float) -> None:
        self.rank, self.seconds = rank, seconds
        self._wait: tuple[float, float] | None = None  # When it began, and how long it may be.
        self._resumed = 0.0
        self.waited = 0.0  # Seconds, over all waits that have ended.
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @property
    def waiting(self) -> bool:
        return self._wait is not None

    def begin(self, at_least: float = 0) -> None:
        self._wait = time.monotonic(), max(self.seconds, at_least)

    def end(self) -> None:
        wait, self._wait = self._wait, None
        self.waited += time.monotonic() - wait[0] if wait else 0

    def _watch(self) -> NoReturn:
        while True:
            before = time.monotonic()
            time.sleep(0.5)
            if not (wait := self._wait):
                continue
            if time.monotonic() - before > 5:  # This process was suspended itself, perhaps with the whole job.
                self._resumed = time.monotonic()
            elif time.monotonic() - max(wait[0], self._resumed) > wait[1]:
                give_up(
                    f"Rank {self.rank} has waited {wait[1]:g} s for the other ranks, so one has stalled or cannot "
                    "be reached. The same command resumes a run. If a rank may take that long, raise --peer-timeout."
                )


def give_up(message: str) -> NoReturn:
    """Ends the process from any thread, whatever the main one is stuck in."""
    with contextlib.suppress(OSError):
        os.write(2, f"Error: {message}\n".encode())
    os._exit(PeerLost.exit_code)
