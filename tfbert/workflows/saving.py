"""When a run saves: by steps, by time, for its best model, and before it leaves."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

from tfbert.config import RunSettings
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import HostsChanged, PeerLost, Stopped
from tfbert.training.callbacks import StepCallback, is_due
from tfbert.training.interruptions import Interruptions
from tfbert.workflows.judging import Judge


class Saver(StepCallback):
    """The last callback of a step. `save` writes a step's checkpoint, and rank 0 alone calls it."""

    def __init__(
        self, ranks: Communicator, run: RunSettings, last: int, save: Callable[[int], None], judge: Judge | None
    ) -> None:
        super().__init__()
        self._ranks, self._interval, self._last, self._save, self._judge = (
            ranks,
            run.checkpoint_every,
            last,
            save,
            judge,
        )
        self._interruptions = Interruptions(ranks, run.checkpoint_minutes)
        self._unsaved = 0  # A step that has been evaluated and logged, but has no checkpoint.

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Goes around `fit`. Signals wait for the end of a step, and after a lost rank, rank 0 saves what it can."""
        with self._interruptions.deferring_signals():
            try:
                yield
            except (PeerLost, HostsChanged) as error:
                # Only if the trainer still stands as that step left it.
                if self._ranks.rank == 0 and self._unsaved and self._unsaved == int(self.model.steps_done.numpy()):
                    log.info(f"Saving step {self._unsaved:,}, as another rank has been lost.")
                    self._save_now()
                if self._ranks.elastic and (received := self._interruptions.received):
                    raise Stopped(f"Stopped by {received.name}.", received) from error
                raise

    def after_step(self, step: int, logs: dict[str, Any]) -> None:
        judge, self._unsaved = self._judge, step
        news = self._interruptions.exchange(bool(judge and is_due(step + 1, judge.interval, self._last)))
        if any(news) or is_due(step, self._interval, self._last) or (judge and judge.needs_checkpoint(step)):
            self._ranks.on_rank_zero(self._save_now)
        if news.stop and (self._interruptions.received or not self._ranks.elastic):
            raise self._stopped(news.stop, step)
        if news.stop or (news.hosts_changed and step < self._last):
            raise HostsChanged

    def _stopped(self, by: signal.Signals, step: int) -> Stopped:
        message = f"Stopped by {by.name}, and saved after step {step:,}. The same command goes on from there."
        return Stopped(message, by, on_all_ranks=not self._ranks.elastic)

    def _save_now(self) -> None:
        step, self._unsaved = self._unsaved, 0
        self._save(step)
        self._interruptions.saved()
