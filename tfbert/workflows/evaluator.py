"""Evaluation during a run: the scores, the best model, stopping early, and the final eval.json."""

import time
from typing import Any

from tfbert import files
from tfbert.config import TrainSettings
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.run_folder import RunFolder
from tfbert.tasks import Task
from tfbert.tasks.base import Evaluation
from tfbert.training import Trainer
from tfbert.training.checkpoints import Checkpoints
from tfbert.training.best_score import BestScore
from tfbert.workflows.evaluate import held_out_dataset
from tfbert.workflows.prepare import PreparedData

IDENTITY = "held-out data or --eval-every, which choose the model,"


class Evaluator:
    """Every rank has one, and all of them see the same scores."""

    def __init__(self, task: Task, settings: TrainSettings, data: PreparedData, rows: int, ranks: Communicator) -> None:
        """`rows` is how many examples a rank scores at once, and must be the same on all."""
        assert data.held_out
        self._task, self._run, self._ranks = task, settings.run, ranks
        self._train, self._held_out = data.train, data.held_out
        usual_interval = data.buckets.steps_per_epoch if self._run.chooses_by_score else 0
        self.interval = usual_interval if settings.run.eval_every is None else settings.run.eval_every
        names = [*task.score_names, "loss"]
        self._metric = settings.run.best_metric or names[0]
        if self._metric not in names:
            raise UserError(f"--best-metric must be one of {', '.join(names)}, not {self._metric!r}.")
        self._dataset = held_out_dataset(data.held_out, rows, settings.data.max_length, ranks)
        self._latest: tuple[int, Evaluation] | None = None

    def identity(self) -> dict[str, Any]:
        """Evaluations are part of a run's identity only where they decide its result."""
        return {IDENTITY: [self._held_out.store.fingerprint, self.interval] if self._run.chooses_by_score else None}

    def attach(self, trainer: Trainer, best: BestScore) -> None:
        self._trainer, self.best = trainer, best

    def evaluate(self, step: int, logs: dict[str, Any]) -> None:
        began = time.perf_counter()
        scores = self._score(step).scores
        logs |= {f"eval_{name}": value for name, value in scores.items()}
        logs["eval_seconds"] = time.perf_counter() - began
        if self._run.chooses_by_score:
            self.best = self.best.after(step, self._metric, scores[self._metric])
        if self.best.has_run_out_of(self._run.patience):
            log.info(f"Stopping early: {self._metric} has not improved since step {self.best.best_step:,}.")
            self._trainer.stop_training = True

    def needs_checkpoint(self, step: int) -> bool:
        """The best model is kept as a checkpoint, and so is the step at which a run stopped."""
        return self._trainer.stop_training or (self._run.keep_best and step == self.best.best_step)

    def conclude(self, checkpoints: Checkpoints, folder: RunFolder) -> None:
        """Leaves the trainer with the model to keep, and writes its scores."""
        step = self._ranks.gather(int(self._trainer.steps_done.numpy()))[0]
        if self._run.keep_best and 0 < self.best.best_step < step:
            step = self.best.best_step
            log.info(f"Keeping the model of step {step:,}, which had the best {self._metric}.")
            self._ranks.on_rank_zero(lambda: checkpoints.load(step))
        if self._latest and self._latest[0] == step:
            final = self._latest[1]
        else:
            self._trainer.synchronize()
            final = self._score(step)
        self._task.head.update(final.tuned)

        def write() -> None:
            if final.predictions is not None:
                files.write_json(folder.predictions, final.predictions)
            scores = {"step": step, **final.scores, "data_fingerprint": self._held_out.store.fingerprint}
            files.write_json(folder.scores, files.json_safe(scores))

        self._ranks.on_rank_zero(write)

    def _score(self, step: int) -> Evaluation:
        found = self._task.score(self._trainer, self._held_out, self._dataset, tune=True)
        found.scores.update(self._task.baselines(self._train, self._held_out))
        self._latest = step, found
        shown = (f"{name} {value:.3f}" for name, value in found.scores.items() if isinstance(value, float))
        log.info(f"Held out, step {step:,}: {'  '.join(shown)}")
        return found
