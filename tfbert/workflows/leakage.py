"""Keeps what a model has been trained on out of its run's held-out score."""

import numpy as np

from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.run_folder import RunFolder
from tfbert.workflows import trained_rows
from tfbert.workflows.prepare import PreparedData
from tfbert.workflows.resolving import Request


def all_trained_rows(request: Request, data: PreparedData, folder: RunFolder) -> np.ndarray:
    """The hashes of the run's training rows and of its ancestors'. A run that has begun may have lost those."""
    if request.record:
        return trained_rows.read(folder.trained_rows)
    teacher = getattr(getattr(data.task, "teacher", None), "folder", None)
    inherited = map(trained_rows.of_model, (request.start.folder, teacher))
    return np.unique(np.concatenate([trained_rows.hashes_of(data.task, data.train), *inherited]))


def without_trained_rows(data: PreparedData, trained: np.ndarray, ranks: Communicator) -> PreparedData:
    """`trained` is needed on rank 0 alone. If no held-out row would be left, all stay, and give a training score."""
    if not (held_out := data.held_out):
        return data
    is_seen = ranks.on_rank_zero(lambda: np.isin(trained_rows.hashes_of(data.task, held_out), trained), patient=True)
    if not len(is_seen):  # The task has no rows to know again, but it has files.
        shared = {path.resolve() for path in data.train_files} & {path.resolve() for path in data.eval_files}
        return data._replace(is_training_score=bool(shared))
    data = data._replace(seen_rows=int(is_seen.sum()), is_training_score=bool(is_seen.all()))
    if data.is_training_score:
        log.warning("The model or an ancestor of it trains on every held-out row, so its score is a training score.")
    elif data.seen_rows:
        log.info(
            f"{data.seen_rows:,} of the {len(is_seen):,} held-out rows are left out of the score, as the model or an "
            "ancestor of it trains on them."
        )
        return data._replace(held_out=held_out.only(~is_seen))
    return data
