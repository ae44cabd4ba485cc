"""Scores a model on held-out files, with the work split over the ranks."""

import tensorflow as tf

from tfbert.config import BatchSettings, DataSettings
from tfbert.console import log
from tfbert.data import Buckets, Plan, make_dataset
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.tasks.base import Evaluation, StoredExamples
from tfbert.training import Trainer
from tfbert.workflows.models import TrainedModel, keras_policy


def held_out_dataset(examples: StoredExamples, rows: int, max_length: int, ranks: Communicator) -> tf.data.Dataset:
    """Every example once, `rows` at a time on each rank."""
    buckets = Buckets.for_lengths(examples.histogram, BatchSettings(total_batch_size=rows * ranks.size), max_length)
    return make_dataset(examples, Plan(examples.lengths, buckets, seed=None), ranks)


def evaluate(model: TrainedModel, data: DataSettings, rows: int, precision: str, ranks: Communicator) -> Evaluation:
    folder, task, max_length = model
    max_length = max_length or min(data.max_length, folder.config.max_position_embeddings)
    with ranks.together(patient=True):
        if not data.eval:
            raise UserError("Give --eval FILES.")
        objective = task.model(folder.config, dtype=keras_policy(precision))
        folder.load_whole(objective)
        examples = task.examples(data.eval, folder.vocabulary(), max_length, None, data.cache_dir)
    log.info(f"Held-out data: {examples.describe()}")
    return task.score(
        Trainer(objective, ranks), examples, held_out_dataset(examples, rows, max_length, ranks), tune=False
    )
