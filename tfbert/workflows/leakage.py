"""Keeps what a model has been trained on out of its run's held-out score."""

from typing import NamedTuple

import numpy as np

from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.run_folder import RunFolder
from tfbert.workflows import trained_rows
from tfbert.workflows.prepare import PreparedData
from tfbert.workflows.resolving import Request

LISTS_ALL_ROWS = "lists_all_rows"  # In run.json.


class Trained(NamedTuple):
    """The rows of a run and of its ancestors. Only rank 0 has their hashes."""

    hashes: np.ndarray = trained_rows.NONE
    is_complete: bool = True  # Not if one of those runs is too old to have listed its rows.


def find_trained(request: Request, data: PreparedData, folder: RunFolder) -> Trained:
    """A run that has begun goes by its own list, as its ancestors may be gone."""
    if request.record:
        return Trained(trained_rows.read(folder.trained_rows), request.record.get(LISTS_ALL_ROWS, False))
    teacher = getattr(getattr(data.task, "teacher", None), "folder", None)
    runs = [run for model in (request.start.folder, teacher) if model and (run := RunFolder.holding(model.path))]
    lists = [trained_rows.hashes_of(data.task, data.train), *(trained_rows.read(run.trained_rows) for run in runs)]
    records = [record for run in runs if (record := run.read_record()).get("task") == data.task.name]
    return Trained(np.unique(np.concatenate(lists)), all(record.get(LISTS_ALL_ROWS) for record in records))


def without_trained_rows(data: PreparedData, trained: Trained, ranks: Communicator) -> PreparedData:
    """If no held-out row would be left, all stay, and give a training score."""
    if not (held_out := data.held_out):
        return data
    is_seen, is_complete = ranks.on_rank_zero(
        lambda: (np.isin(trained_rows.hashes_of(data.task, held_out), trained.hashes), trained.is_complete),
        patient=True,
    )
    if not is_seen.any():  # Without rows to know again, there are still files.
        shared = {path.resolve() for path in data.train_files} & {path.resolve() for path in data.eval_files}
        return data._replace(seen_rows=0 if is_complete or not len(is_seen) else None, is_training_score=bool(shared))
    data = data._replace(seen_rows=int(is_seen.sum()), is_training_score=bool(is_seen.all()))
    if data.is_training_score:
        log.warning("The model or an ancestor of it trains on every held-out row, so its score is a training score.")
        return data
    log.info(
        f"{data.seen_rows:,} of the {len(is_seen):,} held-out rows are left out of the score, as the model or an "
        "ancestor of it trains on them."
    )
    return data._replace(held_out=held_out.only(~is_seen), seen_rows=data.seen_rows if is_complete else None)
