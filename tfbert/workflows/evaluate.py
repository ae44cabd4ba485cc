"""Scores a model on held-out files, with the work split over the ranks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfbert import files, writers
from tfbert.backends import Backend, Inference
from tfbert.config import ComputeSettings, DataSettings
from tfbert.console import log
from tfbert.data.dataset import held_out_dataset
from tfbert.data.examples import StoredExamples
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.modeling import ModelFolder
from tfbert.modeling.layers import keras_policy
from tfbert.readers.beir import is_beir
from tfbert.run_folder import is_score
from tfbert.storage import destination
from tfbert.tasks import Classify, Embed, Evaluation, Task
from tfbert.training import Objective, Trainer
from tfbert.workflows import trained_rows
from tfbert.workflows.findings import tell_details
from tfbert.workflows.models import TrainedModel, open_trained, without


class HeldOut(NamedTuple):
    task: Task
    examples: StoredExamples
    max_length: int

    def score(self, objective: Objective, rows: int, ranks: Communicator, backend: Backend | None = None) -> Evaluation:
        backend = backend or Inference(longest=len(self.examples.store.histogram) - 1)
        dataset = held_out_dataset(self.examples, rows, self.max_length, ranks)
        return self.task.score(Trainer(objective, ranks, scoring=backend), self.examples, dataset, tune=False)


def open_held_out(model: TrainedModel, paths: Sequence[str], cache: str | None = None) -> HeldOut:
    folder, task, max_length = model
    max_length = max_length or min(DataSettings().max_length, folder.config.max_length)
    examples = task.examples(paths, folder.vocabulary(), max_length, None, cache)
    log.info(f"Held-out data: {examples.describe()}")
    return HeldOut(task, examples, max_length)


def evaluate(
    name: str,
    stated: Mapping[str, Any],
    rows: int,
    predictions: Path | None,
    ranks: Communicator,
    mistakes: Path | None = None,
) -> dict[str, Any]:
    """`stated` are the flags of `evaluate`. Rank 0 writes `predictions` and `mistakes`, for a model that has such."""
    data, precision = DataSettings.pick(stated), ComputeSettings.pick(stated).precision
    given = {key: value for key, value in without(stated, ComputeSettings).items() if key not in ("eval", "cache_dir")}
    with ranks.together(patient=True):
        as_embedder = given.pop("embed", False) or any(map(is_beir, data.eval))
        folder, task, _ = model = open_trained(name, given, kind=Embed if as_embedder else None)
        if predictions and task.name != "qa":
            raise UserError("--predictions is for qa models. `tfbert predict` gives the predictions of any model.")
        if mistakes and (writers.is_array(mistakes) or not isinstance(task, Classify) or task.regression):
            raise UserError("--mistakes is for classifiers, and writes a table or JSON Lines.")
        folder.load_whole(objective := task.model(folder.config, dtype=keras_policy(precision)))
        held_out = open_held_out(model, data.eval, data.cache_dir)
    found = held_out.score(objective, rows, ranks)
    found.scores.update(_of_unseen_rows(held_out, folder, objective, rows, ranks))
    if predictions and ranks.rank == 0:
        with destination(predictions) as path:
            files.write_json(path, found.predictions)
    if mistakes and ranks.rank == 0:
        writers.write_rows(mistakes, found.mistakes or ())
    tell_details(found.details)
    return files.json_safe({**found.scores, **found.details})


def _of_unseen_rows(
    held_out: HeldOut, folder: ModelFolder, objective: Objective, rows: int, ranks: Communicator
) -> dict[str, Any]:
    """Nothing, unless the model's run knows some of the rows."""
    hashes = trained_rows.hashes_of(held_out.task, held_out.examples)
    is_seen = ranks.on_rank_zero(lambda: np.isin(hashes, trained_rows.of_model(folder)), patient=True)
    if not (seen := int(is_seen.sum())):
        return {}
    if is_seen.all():
        log.warning("The model or an ancestor of it was trained on every row, so these are training scores.")
        return {"seen_rows": seen, "is_training_score": True}
    log.warning(
        f"The model or an ancestor of it was trained on {seen:,} of the {len(is_seen):,} rows. "
        "The scores that begin with unseen_ leave those out."
    )
    scores = held_out._replace(examples=held_out.examples.only(~is_seen)).score(objective, rows, ranks).scores
    return {"seen_rows": seen} | {f"unseen_{name}": value for name, value in scores.items() if is_score(name)}
