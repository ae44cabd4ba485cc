"""The second stage of a run: its files are read and prepared, which gives the task its head."""

from pathlib import Path
from typing import NamedTuple

from tfbert import migrations
from tfbert.config import BatchSettings, TrainSettings
from tfbert.console import log
from tfbert.data import Buckets
from tfbert.data.dataset import make_layout
from tfbert.data.examples import StoredExamples
from tfbert.data.hold_out import HoldOut
from tfbert.data.layout import Layout
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.modeling.starting_point import StartingPoint
from tfbert.run.resolve import Resolved
from tfbert.tasks.base import DataFiles, Task
from tfbert.tasks.stores import Preparation

_SYNTHETIC_SEQUENCES = 4096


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
        """The greatest length of any batch."""
        held_out = self.held_out.store.histogram if self.held_out else ()
        return max(self.buckets.keys[-1], len(held_out) - 1)

    def layout(self, batch: BatchSettings, ranks: int, shape_price: float = 0) -> Layout:
        return make_layout(self.train, self.buckets, ranks, batch.accumulate, batch.micro_batch_tokens, shape_price)


def prepare_on_ranks(resolved: Resolved, ranks: Communicator) -> PreparedData:
    """Unless the ranks share the work, rank 0 goes first, and the others find what it has left in the cache."""
    goes_first = ranks.rank == 0 or resolved.task.prepares_together
    for is_first_turn in (True, False):
        with ranks.together(patient=True):
            if goes_first == is_first_turn:
                begun_store = migrations.begun_store(resolved.record)
                data = prepare_data(resolved.task, resolved.start, resolved.settings, begun_store)
    return data


def prepare_data(
    task: Task, start: StartingPoint, settings: TrainSettings, begun_store: str | None = None
) -> PreparedData:
    data = settings.data
    if not (data.train or data.synthetic_data):
        raise UserError("Give --train FILES.")
    # Both are looked for first: a slip in --eval should not come to light only after hours of preparing.
    train_files = task.find_files(() if data.synthetic_data else data.train, held_out=False)
    eval_files = task.find_files(data.eval, held_out=True)
    preparation = Preparation(start.vocabulary, data.max_length, data.cache_dir, settings.run.seed, begun_store)
    if data.synthetic_data:
        log.warning("With --synthetic-data the text is random, so the model learns nothing.")
        batch_size = settings.batch.total_batch_size
        train = task.synthetic_examples(-(-_SYNTHETIC_SEQUENCES // batch_size) * batch_size, preparation)
        held_out = (
            task.examples(eval_files, start.vocabulary, data.max_length, None, data.cache_dir) if eval_files else None
        )
    else:
        hold_out = HoldOut(data.hold_out, settings.run.seed) if data.hold_out else None
        task, train, held_out = task.prepare(DataFiles(train_files, eval_files, hold_out), start, preparation)
    clipped = train.store.totals.get("clipped")  # Only TFRecords have this count.
    if clipped and "max_length" not in task.given and task.rules.refuses_unfit_records:
        raise UserError(
            f"{clipped:,} records are longer than {data.max_length} tokens. Give the --max-length that they were made "
            "for, or the one to clip them to."
        )
    log.info(f"Training data: {train.describe()}")
    log.info(f"One example, as the model sees it: {task.show_example(train, start.vocabulary)}")
    if held_out:
        log.info(f"Held-out data: {held_out.describe()}")
    buckets = Buckets.for_lengths(train.histogram, settings.batch, data.max_length)
    return PreparedData(task, train, held_out, buckets, train_files, eval_files)
