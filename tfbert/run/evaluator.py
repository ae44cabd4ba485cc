"""Evaluation during a run: the scores, the best model, and stopping early."""

import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any

from tfbert.console import log
from tfbert.data.mixture import Mixture, parts
from tfbert.modeling.layers import computing_in
from tfbert.run.plan import Run
from tfbert.run.verdict import Evidence, tell_mistakes
from tfbert.run_folder import RunFolder
from tfbert.tasks.evaluation import Evaluation
from tfbert.tf_internals import deterministic_ops
from tfbert.training import Trainer
from tfbert.training.checkpoints import BestScore, Checkpoints, Position

_OF_THE_START = ("mlm_loss", "mlm_accuracy")  # Kept of the starting model, beside the scores that have intervals.


class Evaluator:
    """Scores a run as it trains, and keeps its best model. Every rank has one, and all of them see the same scores."""

    def __init__(self, run: Run, trainer: Trainer, best: BestScore) -> None:
        assert run.evaluations
        assert run.data.held_out
        self.best = best
        self.keeps_start = False
        self._datasets, self.interval, self._metric = run.evaluations
        self._run = run
        self._settings = run.settings.run
        self._task = run.data.task
        self._held_out = run.data.held_out
        self._trainer = trainer
        self._ranks = trainer.communicator
        self._latest: tuple[int, Evaluation] | None = None
        self._of_start: Evaluation | None = None
        self._starting: dict[str, float] = {}

    def resume(self, checkpoints: Checkpoints, done: int) -> None:
        """Makes sure that the best model so far is there, and that its score is comparable with those to come."""
        step = self.best.best_step
        if not (step and self._settings.keep_best):
            return
        if step != done and not self._ranks.on_rank_zero(lambda: checkpoints.is_sound(step)):
            log.warning(
                f"The best model, of step {step:,}, is damaged or missing. That of step {done:,} takes its place."
            )
            self._trainer.synchronize()
            self.best = BestScore().after(done, self._metric, *self._score(done).for_choosing(self._metric))
        elif not self._task.rules.reads_by_format:  # Its score may have been measured otherwise.
            self._ranks.on_rank_zero(lambda: checkpoints.load(step))
            self._trainer.synchronize()
            self.best = self.best._replace(best_score=self._score(step).scores[self._metric])
            self._ranks.on_rank_zero(lambda: checkpoints.load(done))

    def score_start(self, folder: RunFolder, done: int) -> Evaluation | None:
        """Scores the starting model before the first step. A resumed run recalls that, for the same data."""
        data = self._held_out.store.fingerprint
        found = None
        if not done:
            self._trainer.synchronize()
            found = self._score(0)
            names = [name for name in (*_OF_THE_START, *found.intervals) if name in found.scores]
            kept = {f"starting_{name}": found.scores[name] for name in names}
            self._ranks.on_rank_zero(lambda: folder.note_starting_scores({data: kept}))
        self._starting = self._ranks.on_rank_zero(lambda: folder.read_record().get("starting_scores", {}).get(data, {}))
        return found

    def enter_start(self, checkpoints: Checkpoints, found: Evaluation | None) -> None:
        """Makes the model before the first step a candidate, which is kept unless training gains on it."""
        if not self._settings.keep_best:
            return
        self._of_start = found or self._score(0)
        self.best = BestScore().after(0, self._metric, *self._of_start.for_choosing(self._metric))

        def save() -> None:
            checkpoints.save(Position(0, self._run.plan.cursor(0), self.best))
            checkpoints.writer.wait()

        self._ranks.on_rank_zero(save, patient=True)

    def evaluate(self, step: int, logs: dict[str, Any]) -> None:
        began = time.perf_counter()
        found = self._score(step)
        logs |= {f"eval_{name}": value for name, value in found.scores.items() if not isinstance(value, str)}
        logs["eval_seconds"] = time.perf_counter() - began
        if self._settings.chooses_by_score:
            self.best = self.best.after(step, self._metric, *found.for_choosing(self._metric))
        if self.best.has_run_out_of(self._settings.patience):
            log.info(f"Stopping early: {self._metric} has not improved in {self.best.evaluations_since} evaluation(s).")
            self._trainer.stop_training = True

    def needs_checkpoint(self, step: int) -> bool:
        """Whether the step must be saved: it has the best model so far, or the run stops at it."""
        return self._trainer.stop_training or (self._settings.keep_best and step == self.best.best_step)

    def choose(self, checkpoints: Checkpoints) -> tuple[int, Evaluation]:
        """Leaves the trainer with the model to keep, and returns that model's step and scores."""
        step = self._ranks.gather(int(self._trainer.steps_done.numpy()))[0]
        best_step = self.best.best_step
        if self._settings.keep_best and self.best.best_score is not None and best_step < step:
            if self._ranks.on_rank_zero(lambda: checkpoints.load(best_step)):
                log.info(f"Keeping the model of step {best_step:,}, which had the best {self._metric}.")
                step = best_step
            else:
                log.warning(f"The best model, of step {best_step:,}, is damaged or missing. Keeping the last one.")
        if self._latest and self._latest[0] == step:
            return self._latest
        self._trainer.synchronize()
        self.keeps_start = not step and bool(self._starting)
        return step, (None if step else self._of_start) or self._score(step)

    def with_verdict(self, found: Evaluation, losses: Sequence[float]) -> Evaluation:
        tell_mistakes(found.details)
        evidence = self._evidence(found, losses)
        verdict = evidence.verdict()
        scores = found.scores | self._starting
        scores |= {"seen_rows": evidence.seen_rows, "is_training_score": evidence.is_training_score}
        if verdict.interval:
            scores["interval"] = verdict.interval
        return found._replace(scores=scores | {"verdict": verdict.text})

    def _evidence(self, found: Evaluation, losses: Sequence[float]) -> Evidence:
        run = self._run
        store = run.data.train.store
        sequences = store.histogram.sum()
        length = run.settings.data.max_length
        clipped = sum(count for name, count in store.totals.items() if "clipped" in name)
        return Evidence(
            found,
            metric=self._metric,
            usual_metric=self._task.choosing_score(self._held_out),
            starting=self._starting,
            best=self.best,
            keeps_start=self.keeps_start,
            caveat=self._held_out.caveat,
            losses=losses,
            seen_rows=run.data.seen_rows,
            is_training_score=run.data.is_training_score,
            clipped_to=length if length < run.start.config.max_length and 10 * clipped > sequences else None,
            given_rate=run.settings.optimizer.learning_rate if "learning_rate" in run.given else None,
            length_flag="--steps" if self._settings.steps else "--epochs",
        )

    @functools.cached_property
    def _baselines(self) -> dict[str, float]:
        return self._ranks.on_rank_zero(self._find_baselines, patient=True)

    def _find_baselines(self) -> dict[str, float]:
        """The weights of a mixture play no part in them, or the model would be flattered."""
        train = self._run.data.train
        if not isinstance(train, Mixture):
            return self._task.baselines(train, self._held_out)
        whole = Mixture.unweighted(parts(train))
        found = self._task.baselines(whole, self._held_out)
        if isinstance(self._held_out, Mixture):
            for number, (source, held_out) in enumerate(zip(train.sources, parts(self._held_out), strict=True), 1):
                own = self._task.baselines(source.examples or whole, held_out)
                found |= {f"source_{number}_{name}": value for name, value in own.items()}
        return found

    def _score(self, step: int) -> Evaluation:
        """Scores in float32 whatever the run trains in, since the export and other libraries will compute so."""
        with deterministic_ops(False), computing_in(self._trainer.objective, "float32"):
            sources = zip(parts(self._held_out), self._datasets, strict=True)
            by_source = [self._task.score(self._trainer, *source, tune=True) for source in sources]
        found = _pooled([own.scores for own in by_source]) if isinstance(self._held_out, Mixture) else by_source[0]
        found.scores.update(self._baselines)
        self._latest = step, found
        names = [*self._task.score_names(self._held_out), "loss"]
        if len(names) == 1:
            names = [name for name, value in found.scores.items() if isinstance(value, float)]
        shown = [f"{name} {found.scores[name]:.3f}" for name in names if name in found.scores]
        if found.choosing:
            shown.append(f"({self._metric} {found.choosing[self._metric]:.3f} on the rows that choose the model)")
        log.info(f"Held out, step {step:,}: {'  '.join(shown)}")
        return found


def _pooled(by_source: Sequence[dict[str, Any]]) -> Evaluation:
    """The scores of all sources' held-out text together, and the masked-LM loss of each."""
    scores: dict[str, Any] = {"loss": 0.0}
    for term in ("mlm", "nsp"):
        counts = [own.get(f"{term}_labels", 0) for own in by_source]
        if sum(counts):
            for name in (f"{term}_loss", f"{term}_accuracy"):
                scores[name] = statistics.fmean([own.get(name, 0) for own in by_source], counts)
            scores[f"{term}_labels"] = sum(counts)
            scores["loss"] += scores[f"{term}_loss"]
    scores["sequences"] = sum(own["sequences"] for own in by_source)
    return Evaluation(scores | {f"source_{number}_loss": own["mlm_loss"] for number, own in enumerate(by_source, 1)})
