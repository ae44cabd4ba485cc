"""The second stage of a run: its files are read and prepared, which gives the task its head."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from more_itertools import duplicates_everseen, nth

from tfbert import migrations
from tfbert.config import BatchSettings, DataSettings, TrainSettings
from tfbert.console import log
from tfbert.data import Buckets
from tfbert.data.dataset import make_layout
from tfbert.data.examples import StoredExamples
from tfbert.data.hold_out import HoldOut
from tfbert.data.layout import Layout
from tfbert.data.mixture import Mixture, Source, parts
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.modeling.starting_point import StartingPoint
from tfbert.run.resolve import Resolved
from tfbert.storage.paths import Files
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

    def folders(self) -> list[Path]:
        """Those of its stores."""
        return [own.store.folder for examples in (self.train, self.held_out) if examples for own in parts(examples)]


def prepare_on_ranks(resolved: Resolved, ranks: Communicator, passes: Mapping[str, float]) -> PreparedData:
    """Unless the ranks share the work, rank 0 goes first, and the others find what it has left in the cache."""
    goes_first = ranks.rank == 0 or resolved.task.prepares_together
    begun = migrations.begun_stores(resolved.record, resolved.phase)
    for is_first_turn in (True, False):
        with ranks.together(patient=True):
            if goes_first == is_first_turn:
                is_phase = bool(resolved.phase)
                data = prepare_data(resolved.task, resolved.start, resolved.settings, is_phase, begun, passes)
    return data


def prepare_data(
    task: Task,
    start: StartingPoint,
    settings: TrainSettings,
    is_phase: bool = False,
    begun_stores: Sequence[str | None] = (),
    passes: Mapping[str, float] = {},
) -> PreparedData:
    """A phase's data is always a mixture, which goes on after the `passes` that were made over its sources before."""
    data = settings.data
    if not (data.train or data.synthetic_data):
        raise UserError("Give --train FILES.")
    if data.mix and not task.mixes:
        raise UserError(f"The {task.name} task takes no --mix.")
    mixes_tokens = data.mix and task.mixes == "tokens"
    # Both are looked for first: a slip in --eval should not come to light only after hours of preparing.
    train_files = task.find_files(() if data.synthetic_data else data.train, held_out=False)
    eval_files = task.find_files(data.eval, held_out=True)
    seed = settings.run.seed
    files = DataFiles(train_files, eval_files, HoldOut(data.hold_out, seed) if data.hold_out else None)
    preparation = Preparation(start.vocabulary, data.max_length, data.cache_dir, seed, nth(begun_stores, 0))
    if mixes_tokens:
        sources, held_out = _prepare_sources(task, start, data, files, preparation, begun_stores)
    else:
        files = files._replace(sources=_files_by_source(task, data) if data.mix else ())
        task, train, held_out = _prepare_one(task, start, settings, files, preparation)
        sources = [Source(" ".join(data.train) or "random tokens", train, 1)]
    if mixes_tokens or is_phase:
        train = Mixture([own._replace(passes_before=passes.get(own.name, 0)) for own in sources], seed)
    clipped = sum(own.store.totals.get("clipped", 0) for own in parts(train))  # Only TFRecords have this count.
    if clipped and "max_length" not in task.given and task.rules.refuses_unfit_records:
        raise UserError(
            f"{clipped:,} records are longer than {data.max_length} tokens. Give the --max-length that they were made "
            "for, or the one to clip them to."
        )
    if not mixes_tokens:
        log.info(f"Training data: {train.describe()}")
    if files.sources:
        _tell_sources(data, train.source_sizes().tolist(), task.example_name)
    if not passes:
        log.info(f"One example, as the model sees it: {task.show_example(train, start.vocabulary)}")
    if held_out:
        log.info(f"Held-out data: {held_out.describe()}")
    buckets = Buckets.for_lengths(train.histogram, settings.batch, data.max_length)
    return PreparedData(task, train, held_out, buckets, train_files, eval_files)


def _prepare_one(
    task: Task, start: StartingPoint, settings: TrainSettings, files: DataFiles, preparation: Preparation
) -> tuple[Task, StoredExamples, StoredExamples | None]:
    if not settings.data.synthetic_data:
        return task.prepare(files, start, preparation)
    log.warning("With --synthetic-data the text is random, so the model learns nothing.")
    batch_size = settings.batch.total_batch_size
    train = task.synthetic_examples(-(-_SYNTHETIC_SEQUENCES // batch_size) * batch_size, preparation)
    return task, train, _held_out(task, files.eval, preparation) if files.eval else None


def _held_out(task: Task, files: Files, preparation: Preparation) -> StoredExamples:
    return task.examples(files, preparation.vocabulary, preparation.max_length, None, preparation.cache)


def _files_by_source(task: Task, data: DataSettings) -> list[list[Path]]:
    paths = [task.find_files(pattern, held_out=False) for pattern in data.train]
    if shared := next(duplicates_everseen(itertools.chain(*paths), key=Path.resolve), None):
        raise UserError(f"{shared} is in two sources of --mix. Give it in one, and weigh that one higher.")
    return paths


def _tell_sources(data: DataSettings, sizes: Sequence[int], example_name: str) -> None:
    for number, (name, weight) in enumerate(zip(data.train, data.weights, strict=True)):
        size = nth(sizes, number, 0)
        if weight and not size:
            raise UserError(f"{name} has no examples to train on. Leave it out of --train and --mix.")
        share = weight / sum(data.weights)
        log.info(f"Source {number + 1}, {name}: {size:,} {example_name}. It gets {100 * share:.3g}% of the batches.")


def _prepare_sources(
    task: Task,
    start: StartingPoint,
    data: DataSettings,
    files: DataFiles,
    preparation: Preparation,
    begun_stores: Sequence[str | None],
) -> tuple[list[Source], StoredExamples | None]:
    """The sources of --mix, and their held-out data. That has a part for each source, where it can."""
    paths = _files_by_source(task, data)
    sources = []
    held_out = []
    for number, (name, weight) in enumerate(zip(data.train, data.weights, strict=True)):
        if not (weight or files.hold_out):
            sources.append(Source(name, None, 0))
            continue
        own = preparation._replace(begun_store=nth(begun_stores, number))
        _, train, held = task.prepare(files._replace(train=paths[number]), start, own)
        sources.append(Source(name, train if weight else None, weight))
        held_out.append(held)
        share = weight / sum(data.weights)
        size = f"{train.describe()}, {Source(name, train, weight).tokens:,} tokens"
        log.info(f"Source {number + 1}, {name}: {size}. It gets {100 * share:.3g}% of training.")
    if len(data.eval) == len(data.train):
        for name, pattern in zip(data.train, data.eval, strict=True):
            log.info(f"{name} is scored on {pattern}")
        return sources, Mixture.unweighted([_held_out(task, pattern, preparation) for pattern in data.eval])
    if files.hold_out:
        return sources, Mixture.unweighted(list(filter(None, held_out)))
    if data.eval:
        log.info("The held-out files are scored together. For a loss by source, give one --eval for each --train.")
    return sources, held_out[0]
