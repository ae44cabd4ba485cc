"""Scores a model on held-out files, with the work split over the ranks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfbert import files, writers
from tfbert.backends import Backend, Inference
from tfbert.commands.models import TrainedModel, choose_precision, open_to_score
from tfbert.config import DataSettings, EvaluateSettings
from tfbert.console import log
from tfbert.data.dataset import held_out_dataset
from tfbert.data.examples import StoredExamples
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.modeling import ModelFolder
from tfbert.modeling.layers import computing_in
from tfbert.run import trained_rows
from tfbert.run.resolve import require_same_run
from tfbert.run.verdict import tell_mistakes
from tfbert.storage import destination
from tfbert.tasks.base import Task
from tfbert.tasks.classify.task import Classify
from tfbert.tasks.evaluation import Evaluation
from tfbert.training import Objective, Trainer


class HeldOut(NamedTuple):
    """Held-out examples with the task that scores them."""

    task: Task
    examples: StoredExamples
    max_length: int

    def score(
        self, objective: Objective, rows: int, ranks: Communicator, backend: Backend | None = None, tune: bool = False
    ) -> Evaluation:
        backend = backend or Inference(longest=len(self.examples.store.histogram) - 1)
        dataset = held_out_dataset(self.examples, rows, self.max_length, ranks)
        return self.task.score(Trainer(objective, ranks, scoring=backend), self.examples, dataset, tune)

    def seen_by(self, model: ModelFolder) -> np.ndarray:
        """For each row, whether the model or an ancestor of it was trained on it."""
        return np.isin(trained_rows.hashes_of(self.task, self.examples), trained_rows.hashes_of_model(model))

    def without(self, is_seen: np.ndarray) -> "HeldOut":
        return self._replace(examples=self.examples.only(~is_seen)) if is_seen.any() else self


def open_held_out(model: TrainedModel, paths: Sequence[str], cache: str | None = None) -> HeldOut:
    folder, task, max_length = model
    max_length = max_length or min(DataSettings.max_length, folder.config.max_length)
    examples = task.examples(paths, folder.vocabulary(), max_length, None, cache)
    log.info(f"Held-out data: {examples.describe()}")
    return HeldOut(task, examples, max_length)


def evaluate(name: str, given: Mapping[str, Any], ranks: Communicator) -> dict[str, Any]:
    """The scores of the model `name`. Rank 0 also writes --predictions and --mistakes."""
    settings = EvaluateSettings.pick(given)
    with ranks.together(patient=True):
        model = open_to_score(name, "evaluate", given)
        folder, task, _ = model
        if settings.predictions and task.name != "qa":
            raise UserError("--predictions is for qa models. `tfbert predict` gives the predictions of any model.")
        has_classes = isinstance(task, Classify) and not task.head.is_regression
        if settings.mistakes and (writers.is_array(Path(settings.mistakes)) or not has_classes):
            raise UserError("--mistakes is for classifiers, and writes a table or JSON Lines.")
        objective = task.model(folder.config)
        folder.load_whole(objective)
        held_out = open_held_out(model, settings.eval, settings.cache_dir)
    require_same_run(ranks, {"held-out data": held_out.examples.store.fingerprint})
    with computing_in(objective.encoder, choose_precision(given, folder.config, ranks)):
        found = held_out.score(objective, settings.batch_size, ranks)
        is_seen = ranks.on_rank_zero(lambda: held_out.seen_by(folder), patient=True)

        def score_unseen() -> dict[str, Any]:
            if found.by_query:
                return found.among(~is_seen)
            return held_out.without(is_seen).score(objective, settings.batch_size, ranks).scores

        found.scores.update(trained_rows.unseen_scores(is_seen, score_unseen))
    if settings.predictions and ranks.rank == 0:
        with destination(Path(settings.predictions)) as path:
            files.write_json(path, found.predictions)
    if settings.mistakes and ranks.rank == 0:
        writers.write_rows(Path(settings.mistakes), found.mistakes or ())
    tell_mistakes(found.details)
    return files.json_safe({**found.scores, **found.details})
