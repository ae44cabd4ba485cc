"""When a run saves: by steps, by time, for its best model, and before it leaves."""

from collections.abc import Callable
from typing import Any

from tfbert.config import RunSettings
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import HostsChanged, Stopped
from tfbert.training.callbacks import StepCallback
from tfbert.training.interruptions import Interruptions


class Saver(StepCallback):
    """The last callback of a step.

    Args:
        save: Writes the checkpoint of a step. Rank 0 alone calls it.
        also: Says of further steps that they need one.
    """

    def __init__(
        self, ranks: Communicator, run: RunSettings, last: int, save: Callable[[int], None], also: Callable[[int], bool]
    ) -> None:
        super().__init__()
        self._ranks, self._interval, self._last, self._save, self._also = ranks, run.checkpoint_every, last, save, also
        self.interruptions = Interruptions(ranks, run.checkpoint_minutes)
        self._unsaved: int | None = None  # A step that has been evaluated and logged, but has no checkpoint.

    def after_step(self, step: int, logs: dict[str, Any]) -> None:
        self._unsaved = step
        news = self.interruptions.exchange()
        if any(news) or step == self._last or (self._interval and step % self._interval == 0) or self._also(step):
            self._ranks.on_rank_zero(self.save_now)
        if news.stop and (self.interruptions.received or not self._ranks.elastic):
            message = (
                f"Stopped by {news.stop.name}, and saved after step {step:,}. The same command goes on from there."
            )
            raise Stopped(message, news.stop, on_all_ranks=not self._ranks.elastic)
        if news.stop or (news.hosts_changed and step < self._last):
            raise HostsChanged

    def save_now(self) -> None:
        assert self._unsaved
        step, self._unsaved = self._unsaved, None
        self._save(step)
        self.interruptions.saved()

    def rescue(self) -> None:
        """After another rank has been lost: saves, if the trainer still stands as a whole step left it."""
        if self._ranks.rank == 0 and self._unsaved and self._unsaved == int(self.model.steps_done.numpy()):
            log.info(f"Saving step {self._unsaved:,}, as another rank has been lost.")
            self.save_now()
