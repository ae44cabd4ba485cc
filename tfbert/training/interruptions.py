"""What reaches one rank from outside a run, and how all ranks come to act on it after the same step."""

import contextlib
import select
import signal
import sys
import time
from typing import NamedTuple

import tensorflow as tf

from tfbert.distributed import Communicator
from tfbert.distributed.launcher import SIGNALS, handling_signals, launched_as

_PACE_SECONDS = 0.25  # An exchange takes milliseconds, which is much beside a short step.
_MOST_PASSED = 7


class Interrupts(NamedTuple):
    """What has reached any rank, as all of them know it. Each of these calls for a checkpoint."""

    stop: signal.Signals | None = None
    hosts_changed: bool = False
    time_to_save: bool = False


class Interruptions:
    """Collects signals, changes of hosts and the checkpoint clock, and tells all ranks of them.

    Args:
        ranks: Reaches the other ranks.
        minutes: The time between checkpoints by rank 0's clock; 0 for none.

    Attributes:
        received: The signal that this rank got, if any.
    """

    def __init__(self, ranks: Communicator, minutes: float) -> None:
        self._ranks = ranks
        self._minutes = minutes
        self.received: signal.Signals | None = None
        self._saved_at = self._exchanged_at = time.monotonic()
        self._to_pass = self._passed = 0  # Steps without an exchange: as agreed at the last one, and so far.

    def deferring_signals(self) -> contextlib.AbstractContextManager[None]:
        """A context in which a signal is only noted, except for a second Ctrl-C."""
        return handling_signals(self._note)

    def _note(self, number: int, _: object) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or signal.Signals(number)

    def saved(self) -> None:
        """Restarts the checkpoint clock."""
        self._saved_at = time.monotonic()

    def may_wait(self) -> bool:
        """Whether this step can do without an exchange, as one of several short ones. The same on every rank."""
        waits = self._passed < self._to_pass
        if waits:
            self._passed += 1
        return waits

    def exchange(self, evaluates_next: bool = False, must_save: bool = False) -> Interrupts:
        """Shares what each rank knows. Every rank must call it, after each step that may not wait.

        A step is saved only after its evaluation, which can outlast a grace period. So no more than a minute's work
        goes into one unsaved.
        """
        if not self.received and _launcher_is_gone():
            self.received = signal.SIGHUP
        minutes = min(self._minutes, 1) if evaluates_next else self._minutes
        due = must_save or (self._ranks.rank == 0 and 0 < minutes * 60 <= time.monotonic() - self._saved_at)
        own = [self._steps_to_pass(), self._ranks.hosts_changed, due, *(self.received == number for number in SIGNALS)]
        totals = self._ranks.total(tf.constant([int(value) for value in own], tf.int64)).numpy().tolist()
        self._to_pass, hosts_changed, due, *signalled = totals
        self._passed = 0
        self._exchanged_at = time.monotonic()
        first = next((number for number, count in zip(SIGNALS, signalled, strict=True) if count), None)
        return Interrupts(first, hosts_changed > 0, due > 0)

    def _steps_to_pass(self) -> int:
        """How many steps may go without an exchange. Rank 0 decides, by how long the latest ones took."""
        if self._ranks.rank > 0 or self._ranks.size == 1:
            return 0
        step_seconds = max(time.monotonic() - self._exchanged_at, 1e-9) / (self._passed + 1)
        return min(max(int(_PACE_SECONDS / step_seconds) - 1, 0), _MOST_PASSED)


def _launcher_is_gone() -> bool:
    """Whether horovodrun or its ssh has ended. On another host that sends no signal, but output loses its reader."""
    if not launched_as() or not sys.__stderr__:
        return False
    watch = select.poll()
    watch.register(sys.__stderr__, 0)  # Errors and hang-ups are reported unasked.
    return bool(watch.poll(0))
