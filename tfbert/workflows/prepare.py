"""The second stage of a run: its files are read and prepared, which gives the task its head."""

from pathlib import Path
from typing import NamedTuple

from tfbert.config import BatchSettings, DataSettings
from tfbert.console import log
from tfbert.data import Buckets
from tfbert.data.dataset import make_layout
from tfbert.data.examples import StoredExamples
from tfbert.data.hold_out import HoldOut
from tfbert.data.layout import Layout
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.modeling.starting_point import StartingPoint
from tfbert.storage.copies import size_of
from tfbert.tasks import Task
from tfbert.text import Vocabulary
from tfbert.workflows.resolving import Request

_SYNTHETIC_SEQUENCES = 4096
_SLOW_TO_READ = 2**20  # Bytes.


class PreparedData(NamedTuple):
    task: Task  # With its head.
    train: StoredExamples
    held_out: StoredExamples | None
    buckets: Buckets  # Of the training data.
    train_files: list[Path]
    eval_files: list[Path]
    seen_rows: int | None = 0  # Held-out rows that the model or an ancestor trains on. None if that is not known.
    is_training_score: bool = False  # Those are all of them, so they have not been left out.

    @property
    def longest(self) -> int:
        """No batch has a greater length."""
        held_out = self.held_out.store.histogram if self.held_out else ()
        return max(self.buckets.keys[-1], len(held_out) - 1)

    def layout(self, batch: BatchSettings, ranks: int, shape_price: float = 0) -> Layout:
        return make_layout(self.train, self.buckets, ranks, batch.accumulate, batch.micro_batch_tokens, shape_price)


def prepare_on_ranks(request: Request, ranks: Communicator) -> PreparedData:
    """Unless the ranks share the work, rank 0 goes first, and the others find what it has left in the cache."""
    settings, turn = request.settings, int(ranks.rank > 0 and not request.task.prepares_together)
    for now in range(2):
        with ranks.together(patient=True):
            if now == turn:
                data = prepare_data(request.task, request.start, settings.data, settings.batch, settings.run.seed)
    return data


def prepare_data(
    task: Task, start: StartingPoint, data: DataSettings, batch: BatchSettings, seed: int = 0
) -> PreparedData:
    if not (data.train or data.synthetic_data):
        raise UserError("Give --train FILES.")
    # Both are looked for first: a slip in --eval should not come to light only after hours of preparing.
    train_files = task.find_data(() if data.synthetic_data else data.train, held_out=False)
    eval_files = task.find_data(data.eval, held_out=True)
    if sum(map(size_of, train_files)) > _SLOW_TO_READ:
        task.glance_at(eval_files)
    task = task.surveyed(train_files, start, data.max_length, data.cache_dir)
    train, held_out = _examples(task, start.vocabulary, data, batch, seed, train_files, eval_files)
    if (clipped := train.store.totals.get("clipped")) and not data.was_given("max_length") and task.rules > 1:
        raise UserError(
            f"{clipped:,} records are longer than {data.max_length} tokens. Give the --max-length that they were made "
            "for, or the one to clip them to."
        )
    log.info(f"Training data: {train.describe()}")
    log.info(f"One example, as the model sees it: {task.show_example(train, start.vocabulary)}")
    if held_out:
        log.info(f"Held-out data: {held_out.describe()}")
    buckets = Buckets.for_lengths(train.histogram, batch, data.max_length)
    return PreparedData(task, train, held_out, buckets, train_files, eval_files)


def _examples(
    task: Task,
    vocabulary: Vocabulary,
    data: DataSettings,
    batch: BatchSettings,
    seed: int,
    train_files: list[Path],
    eval_files: list[Path],
) -> tuple[StoredExamples, StoredExamples | None]:
    if data.hold_out:
        return task.split(train_files, vocabulary, data.max_length, HoldOut(data.hold_out, seed), data.cache_dir)
    held_out = task.examples(eval_files, vocabulary, data.max_length, None, data.cache_dir) if eval_files else None
    if not data.synthetic_data:
        return task.examples(train_files, vocabulary, data.max_length, seed, data.cache_dir), held_out
    log.warning("With --synthetic-data the text is random, so the model learns nothing.")
    count = -(-_SYNTHETIC_SEQUENCES // batch.total_batch_size) * batch.total_batch_size  # No update is short.
    return task.synthetic_examples(count, vocabulary, data.max_length, seed, data.cache_dir), held_out
