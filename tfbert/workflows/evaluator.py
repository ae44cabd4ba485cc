"""Evaluation during a run: the scores, the best model, and stopping early."""

import time
from typing import Any

from tfbert.console import log
from tfbert.run_folder import RunFolder
from tfbert.tasks import Evaluation
from tfbert.tf_internals import deterministic_ops
from tfbert.training import Trainer
from tfbert.training.checkpoints import BestScore, Checkpoints
from tfbert.workflows.findings import tell_details
from tfbert.workflows.planning import Run
from tfbert.workflows.verdict import Standing

_OF_THE_START = ("mlm_loss", "mlm_accuracy")  # Beside the scores that have intervals.


class Evaluator:
    """Every rank has one, and all of them see the same scores."""

    def __init__(self, run: Run, trainer: Trainer, best: BestScore) -> None:
        assert run.evaluations
        self._data, self._settings, self._trainer, self.best = run.data, run.settings.run, trainer, best
        self._run = run
        self._dataset, self.interval, self._metric, self._rescores = run.evaluations
        self._latest: tuple[int, Evaluation] | None = None
        self._starting: dict[str, float] = {}

    def resume(self, checkpoints: Checkpoints, done: int) -> None:
        """Makes sure that the best model so far is there, and that its score is comparable with those to come."""
        ranks, step = self._trainer.communicator, self.best.best_step
        if not (step and self._settings.keep_best):
            return
        if step != done and not ranks.on_rank_zero(lambda: checkpoints.is_sound(step)):
            log.warning(
                f"The best model, of step {step:,}, is damaged or missing. That of step {done:,} takes its place."
            )
            self._trainer.synchronize()
            scores = self._score(done).scores
            self.best = BestScore().after(done, self._metric, scores[self._metric], scores.get("loss"))
        elif self._rescores:
            ranks.on_rank_zero(lambda: checkpoints.load(step))
            self._trainer.synchronize()
            self.best = self.best._replace(best_score=self._score(step).scores[self._metric])
            ranks.on_rank_zero(lambda: checkpoints.load(done))

    def recall_start(self, folder: RunFolder, done: int) -> None:
        """Scores the starting model before the first step. A resumed run recalls that, for the same data."""
        assert self._data.held_out
        ranks, data = self._trainer.communicator, self._data.held_out.store.fingerprint
        if not done:
            self._trainer.synchronize()
            found = self._score(0)
            names = [name for name in (*_OF_THE_START, *found.intervals) if name in found.scores]
            kept = {f"starting_{name}": found.scores[name] for name in names}
            ranks.on_rank_zero(lambda: folder.note_starting_scores({data: kept}))
        self._starting = ranks.on_rank_zero(lambda: folder.read_record().get("starting_scores", {}).get(data, {}))

    def evaluate(self, step: int, logs: dict[str, Any]) -> None:
        began = time.perf_counter()
        scores = self._score(step).scores
        logs |= {f"eval_{name}": value for name, value in scores.items() if not isinstance(value, str)}
        logs["eval_seconds"] = time.perf_counter() - began
        if self._settings.chooses_by_score:
            self.best = self.best.after(step, self._metric, scores[self._metric], scores.get("loss"))
        if self.best.has_run_out_of(self._settings.patience):
            log.info(f"Stopping early: {self._metric} has not improved in {self.best.evaluations_since} evaluation(s).")
            self._trainer.stop_training = True

    def needs_checkpoint(self, step: int) -> bool:
        """The best model is kept as a checkpoint, and so is the step at which a run stopped."""
        return self._trainer.stop_training or (self._settings.keep_best and step == self.best.best_step)

    def conclude(self, checkpoints: Checkpoints, losses: tuple[float, ...]) -> tuple[int, Evaluation]:
        """Leaves the trainer with the model to keep, and returns that model's step and scores, with their verdict."""
        ranks = self._trainer.communicator
        step = ranks.gather(int(self._trainer.steps_done.numpy()))[0]
        if self._settings.keep_best and 0 < (best := self.best.best_step) < step:
            if ranks.on_rank_zero(lambda: checkpoints.load(best)):
                log.info(f"Keeping the model of step {best:,}, which had the best {self._metric}.")
                step = best
            else:
                log.warning(f"The best model, of step {best:,}, is damaged or missing. Keeping the last one.")
        if not (self._latest and self._latest[0] == step):
            self._trainer.synchronize()
            self._latest = step, self._score(step)
        found = self._latest[1]
        tell_details(found.details)
        verdict = Standing(self._run, found, self._starting, self.best, losses).verdict()
        scores = found.scores | self._starting | {"seen_rows": self._data.seen_rows}
        scores["is_training_score"] = self._data.is_training_score
        scores |= {"interval": verdict.interval} if verdict.interval else {}
        return step, found._replace(scores=scores | {"verdict": verdict.text})

    def _score(self, step: int) -> Evaluation:
        task, held_out = self._data.task, self._data.held_out
        assert held_out
        with deterministic_ops(False):
            found = task.score(self._trainer, held_out, self._dataset, tune=True)
        found.scores.update(task.baselines(self._data.train, held_out))
        self._latest = step, found
        main = [*task.scores_of(held_out), "loss"]
        names = main if main[1:] else [name for name, value in found.scores.items() if isinstance(value, float)]
        shown = (f"{name} {found.scores[name]:.3f}" for name in names if name in found.scores)
        log.info(f"Held out, step {step:,}: {'  '.join(shown)}")
        return found
