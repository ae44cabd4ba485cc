"""What a run does between steps: it saves when that is due, and watches that pre-training learns from context."""

import collections
import contextlib
import signal
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from tfbert.config import PRESETS, RunSettings
from tfbert.config.defaults import scaled_rate
from tfbert.console import log
from tfbert.data.mixture import Mixture
from tfbert.data.plan import PlannedBatch
from tfbert.distributed import Communicator
from tfbert.errors import HostsChanged, PeerLost, Stopped
from tfbert.modeling.families import family_of
from tfbert.run.evaluator import Evaluator
from tfbert.run.plan import Run
from tfbert.run_folder import RunFolder
from tfbert.streams import Background
from tfbert.training.callbacks import StepCallback, is_due
from tfbert.training.divergence import StopOnDivergence, check_weights, reconcile_weights
from tfbert.training.interruptions import Interruptions

_RECENT = 100  # Steps.
_FIRST_CHECK = 5_000  # Steps. A model that will learn has begun to by then.
_NEAR = 0.95  # A text's topic alone is worth a few percent of the loss.


class Checkpointer(StepCallback):
    """Saves by steps, by time, for the best model, and before the run leaves. It is the last callback of a step.

    Rank 0 alone calls `save`, which hands a step's checkpoint to the `writer`.
    """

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
        self._ranks = ranks
        self._interval = run.checkpoint_every
        self._last = last
        self._save = save
        self._evaluator = evaluator
        self._writer = writer
        self._divergence = divergence
        self._folder = folder
        self._pinned = pinned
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
        evaluator = self._evaluator
        self._unsaved = step
        evaluates_next = bool(evaluator and is_due(step + 1, evaluator.interval, self._last))
        scheduled = is_due(step, self._interval, self._last) or step == self._pinned
        near_evaluation = evaluates_next or (evaluator and is_due(step, evaluator.interval, self._last))
        if not (scheduled or near_evaluation or self.model.stop_training) and self._interruptions.may_wait():
            return
        # If the last checkpoint could not be written, saving again raises that error, and on every rank.
        interrupts = self._interruptions.exchange(
            evaluates_next, must_save=self._writer.failed or self._folder.is_taken_over
        )
        ends = step == self._last or self.model.stop_training
        if ends:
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
        step = self._unsaved
        self._unsaved = 0
        self._folder.require_claim()
        check_weights(self.model.objective, step)
        self._save(step)
        if wait:
            self._writer.wait()
            self._folder.flush()
        self._interruptions.saved()


class SourceLog(StepCallback):
    """Adds its phase to a step's logs, and with --mix how many of its tokens came from each source."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._of_phase = {"phase": run.span.phase} if run.span.end - run.span.start < run.steps else {}
        self._mixture = run.data.train if run.settings.data.mix else None
        self._coming: collections.deque[list[int]] = collections.deque()

    def note(self, batch: PlannedBatch) -> None:
        """Takes the batches in order, as they are loaded."""
        if isinstance(self._mixture, Mixture):
            self._coming.append(self._mixture.source_tokens(batch.ids))

    def after_step(self, step: int, logs: dict[str, Any]) -> None:
        logs |= self._of_phase
        if self._coming:
            logs["source_tokens"] = self._coming.popleft()


class StallWatch(StepCallback):
    """Warns of a model that has learnt only word frequencies.

    It compares the training loss with `blind_loss`, that of the best model which reads no other token. It looks
    at the end of a run, and in a long one also at steps that double from `_FIRST_CHECK`.
    """

    def __init__(self, blind_loss: float, run: Run) -> None:
        super().__init__()
        self._blind_loss = blind_loss
        self._run = run
        self._losses: collections.deque[float] = collections.deque(maxlen=min(_RECENT, max(run.steps // 10, 1)))

    def after_step(self, step: int, logs: dict[str, Any]) -> None:
        if not logs["skipped"]:
            self._losses.append(float(logs["mlm_loss"]))
        rounds, beyond = divmod(step, _FIRST_CHECK)
        is_time = step == self._run.steps or self.model.stop_training or (not beyond and rounds.bit_count() == 1)
        if not (is_time and self._losses):
            return
        loss = statistics.fmean(self._losses)
        if loss > _NEAR * self._blind_loss:
            log.warning(
                f"After {step:,} steps the model has learnt little more than word frequencies: its training loss is "
                f"{loss:.2f}, and on those masks {self._blind_loss:.2f} needs no context. {_advice(self._run, step)}"
            )


def _advice(run: Run, step: int) -> str:
    model = run.settings.model
    optimizer = run.settings.optimizer
    if model.init_from:
        return "Train for longer, or try a --learning-rate three times higher or lower."
    is_preset = model.model in PRESETS
    has_local_start = bool(family_of(run.start.config).initialize_locally)
    if is_preset and "learning_rate" in run.given:
        remedies = [f"leave out --learning-rate, so that {model.model} gets the settings that suit it"]
    else:
        rate = "" if is_preset else f" --learning-rate {scaled_rate('muon', run.start.config.hidden_size):.1g}"
        remedies = ["use --init local"] if has_local_start and model.init != "local" else []
        if optimizer.optimizer != "muon":
            remedies.append(f"use --optimizer muon{rate}")
    if step < _FIRST_CHECK:
        how = "more steps in the last phase" if run.span.start else "more --epochs or a smaller --total-batch-size"
        remedies.append(f"make more updates, by {how}")
    if not (is_preset and PRESETS[str(model.model)].is_modern):
        remedies.append("take a --model such as modern-tiny, which learns far sooner")
    return f"You could {'; or '.join(remedies or ['try a --learning-rate three times lower'])}."
