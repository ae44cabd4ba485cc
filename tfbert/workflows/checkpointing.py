"""When a run saves: by steps, by time, for its best model, and before it leaves."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

from tfbert.config import RunSettings
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import HostsChanged, PeerLost, Stopped
from tfbert.run_folder import RunFolder
from tfbert.streams import Background
from tfbert.training.callbacks import StepCallback, is_due
from tfbert.training.divergence import StopOnDivergence, check_weights, reconcile_weights
from tfbert.training.interruptions import Interruptions
from tfbert.workflows.evaluator import Evaluator


class Checkpointer(StepCallback):
    """The last callback of a step. Rank 0 alone calls `save`, which hands a step's checkpoint to the `writer`."""

    def __init__(
        self,
        ranks: Communicator,
        run: RunSettings,
        last: int,
        save: Callable[[int], None],
        evaluator: Evaluator | None,
        writer: Background,
        divergence: StopOnDivergence,
        folder: RunFolder,
        pinned: int | None = None,
    ) -> None:
        super().__init__()
        self._ranks, self._interval, self._last = ranks, run.checkpoint_every, last
        self._save, self._evaluator, self._writer, self._divergence = save, evaluator, writer, divergence
        self._folder, self._pinned = folder, pinned
        self._interruptions = Interruptions(ranks, run.checkpoint_minutes)
        self._unsaved = 0  # A step that has been evaluated and logged, but has no checkpoint.

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Goes around `fit`. Signals wait for the end of a step, and after a lost rank, rank 0 saves what it can."""
        with self._interruptions.deferring_signals(), contextlib.closing(self._writer):
            try:
                yield
            except (PeerLost, HostsChanged) as error:
                # Only if the trainer still stands as that step left it.
                if self._ranks.rank == 0 and self._unsaved and self._unsaved == int(self.model.steps_done.numpy()):
                    log.info(f"Saving step {self._unsaved:,}, as another rank has been lost.")
                    self._save_now(wait=True)
                if self._ranks.elastic and (received := self._interruptions.received):
                    raise Stopped(f"Stopped by {received.name}.", received) from error
                raise

    def after_step(self, step: int, logs: dict[str, Any]) -> None:
        evaluator, self._unsaved = self._evaluator, step
        evaluates_next = bool(evaluator and is_due(step + 1, evaluator.interval, self._last))
        scheduled = is_due(step, self._interval, self._last) or step == self._pinned
        near_evaluation = evaluates_next or (evaluator and is_due(step, evaluator.interval, self._last))
        if not (scheduled or near_evaluation or self.model.stop_training) and self._interruptions.may_wait():
            return
        # If the last checkpoint could not be written, saving again raises that error, and on every rank.
        interrupts = self._interruptions.exchange(
            evaluates_next, must_save=self._writer.failed or self._folder.is_taken_over
        )
        if ends := step == self._last or self.model.stop_training:
            self._divergence.check_end(step)
        leaving = ends or interrupts.stop or interrupts.hosts_changed
        # While the loss is far too high, a routine checkpoint would push out the good ones.
        routine = (scheduled or any(interrupts)) and not self._divergence.is_in_doubt
        if leaving or routine or (evaluator and evaluator.needs_checkpoint(step)):
            reconcile_weights(self.model, step)
            self._ranks.on_rank_zero(lambda: self._save_now(wait=bool(leaving)), patient=bool(leaving))
        if interrupts.stop and (self._interruptions.received or not self._ranks.elastic):
            raise self._stopped(interrupts.stop, step)
        if interrupts.stop or (interrupts.hosts_changed and step < self._last):
            raise HostsChanged

    def _stopped(self, by: signal.Signals, step: int) -> Stopped:
        message = f"Stopped by {by.name}, and saved after step {step:,}. The same command goes on from there."
        return Stopped(message, by, on_all_ranks=not self._ranks.elastic)

    def _save_now(self, wait: bool) -> None:
        step, self._unsaved = self._unsaved, 0
        self._folder.require_claim()
        check_weights(self.model.objective, step)
        self._save(step)
        if wait:
            self._writer.wait()
            self._folder.flush()
        self._interruptions.saved()
