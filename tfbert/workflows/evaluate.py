"""Scores a model on held-out files, with the work split over the ranks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfbert import files
from tfbert.config import BatchSettings, ComputeSettings, DataSettings
from tfbert.console import log
from tfbert.data import Buckets, Plan, make_dataset
from tfbert.data.examples import StoredExamples
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.modeling.encoder import bound_length
from tfbert.modeling.layers import keras_policy
from tfbert.readers.finding import refuse_as_input
from tfbert.training import Trainer
from tfbert.workflows.models import open_trained, without


def held_out_dataset(examples: StoredExamples, rows: int, max_length: int, ranks: Communicator) -> tf.data.Dataset:
    """Every example once, `rows` at a time on each rank."""
    buckets = Buckets.for_lengths(examples.histogram, BatchSettings(total_batch_size=rows * ranks.size), max_length)
    return make_dataset(examples, Plan(examples.lengths, buckets, seed=None), ranks)


def evaluate(
    name: str, stated: Mapping[str, Any], rows: int, predictions: Path | None, ranks: Communicator
) -> dict[str, Any]:
    """`stated` are the flags of `evaluate`. Rank 0 writes the `predictions` of a model that has a format for them."""
    data, precision = DataSettings.pick(stated), ComputeSettings.pick(stated).precision
    given = {key: value for key, value in without(stated, ComputeSettings).items() if key not in ("eval", "cache_dir")}
    with ranks.together(patient=True):
        refuse_as_input(data.eval, {"--predictions": predictions})
        folder, task, max_length = open_trained(name, given)
        if predictions and task.name != "qa":
            raise UserError("--predictions is for qa models. `tfbert predict` gives the predictions of any model.")
        if not data.eval:
            raise UserError("Give --eval FILES.")
        max_length = max_length or min(data.max_length, folder.config.max_length)
        folder.load_whole(objective := task.model(folder.config, dtype=keras_policy(precision)))
        bound_length(objective, max_length)
        examples = task.examples(data.eval, folder.vocabulary(), max_length, None, data.cache_dir)
    log.info(f"Held-out data: {examples.describe()}")
    dataset = held_out_dataset(examples, rows, max_length, ranks)
    found = task.score(Trainer(objective, ranks), examples, dataset, tune=False)
    if predictions and ranks.rank == 0:
        files.write_json(predictions, found.predictions)
    return files.json_safe(found.scores)
