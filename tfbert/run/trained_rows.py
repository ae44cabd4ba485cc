"""Keeps the rows that a model has been trained on out of its held-out score.

They are those of its own run, and of the runs of its starting model and its teacher. A run folder keeps their hashes.
A model folder, which gets published, has none.
"""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from tfbert.console import log
from tfbert.data.examples import StoredExamples
from tfbert.distributed import Communicator
from tfbert.errors import reading_errors
from tfbert.modeling import ModelFolder
from tfbert.run.prepare import PreparedData
from tfbert.run_folder import RunFolder, is_score
from tfbert.tasks.base import Task

LISTS_ALL_ROWS = "lists_all_rows"  # A key of run.json.
_NONE = np.zeros(0, np.uint64)


class TrainedRows(NamedTuple):
    """The rows of a run and of its ancestors. Only rank 0 has their hashes."""

    hashes: np.ndarray = _NONE
    is_complete: bool = True  # False if one of those runs is too old to have listed its rows.

    def as_file(self) -> bytes:
        return safetensors.numpy.save({"hashes": self.hashes}) if len(self.hashes) else b""


def hashes_of(task: Task, examples: StoredExamples) -> np.ndarray:
    """A hash for each labelled row. They differ between tasks, as a text's tags do not give its class away."""
    return examples.row_hashes() ^ _key_of(task)


def text_hashes_of_model(task: Task, model: ModelFolder) -> np.ndarray:
    """The rows on which a model was trained for that task, each by the `hash_of` its texts."""
    return hashes_of_model(model) ^ _key_of(task)


def _key_of(task: Task) -> np.uint64:
    return np.uint64(zlib.crc32(task.name.encode()))


def hashes_of_model(model: ModelFolder) -> np.ndarray:
    """The hashes of the rows of the run whose model or checkpoint this is, if any."""
    run = RunFolder.holding(model.path)
    return _read(run.trained_rows) if run else _NONE


def _read(path: Path) -> np.ndarray:
    if not path.exists():
        return _NONE
    with reading_errors(str(path)):
        return safetensors.numpy.load_file(path)["hashes"]


def unseen_scores(is_seen: np.ndarray, score_others: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
    """What a command adds to its scores if the model was trained on some of the rows."""
    seen = int(is_seen.sum())
    if not seen:
        return {}
    if is_seen.all():
        log.warning("The model or an ancestor of it was trained on every row, so these are training scores.")
        return {"seen_rows": seen, "is_training_score": True}
    log.warning(
        f"The model or an ancestor of it was trained on {seen:,} of the {len(is_seen):,} rows. "
        "The scores that begin with unseen_ leave those out."
    )
    return {"seen_rows": seen} | {f"unseen_{name}": x for name, x in score_others().items() if is_score(name)}


def find_trained_rows(
    data: PreparedData, start: ModelFolder | None, record: Mapping[str, Any], folder: RunFolder
) -> TrainedRows:
    """The rows that the run and its ancestors train on.

    A run that has begun, and so has a `record`, goes by its own list, as its ancestors may be gone.
    """
    if record:
        return TrainedRows(_read(folder.trained_rows), record.get(LISTS_ALL_ROWS, False))
    ancestors = filter(None, [start, data.task.teacher.folder if data.task.teacher else None])
    runs = list(filter(None, (RunFolder.holding(model.path) for model in ancestors)))
    hashes = [hashes_of(data.task, data.train), *(_read(run.trained_rows) for run in runs)]
    records = [run.read_record() for run in runs]
    is_complete = all(own.get(LISTS_ALL_ROWS) for own in records if own.get("task") == data.task.name)
    return TrainedRows(np.unique(np.concatenate(hashes)), is_complete)


def without_trained_rows(data: PreparedData, trained: TrainedRows, ranks: Communicator) -> PreparedData:
    """The data with those rows left out of its score. If none would be left, all stay, and give a training score."""
    held_out = data.held_out
    if not held_out:
        return data
    is_seen, is_complete = ranks.on_rank_zero(
        lambda: (np.isin(hashes_of(data.task, held_out), trained.hashes), trained.is_complete), patient=True
    )
    seen = int(is_seen.sum())
    if not seen:  # A corpus has no rows to know again, but it has files.
        shared = {path.resolve() for path in data.train_files} & {path.resolve() for path in data.eval_files}
        is_trained = bool(shared) and not data.train.excludes_held_out
        return data._replace(seen_rows=0 if is_complete or not len(is_seen) else None, is_training_score=is_trained)
    if is_seen.all():
        log.warning("The model or an ancestor of it trains on every held-out row, so its score is a training score.")
        return data._replace(seen_rows=seen, is_training_score=True)
    log.info(
        f"{seen:,} of the {len(is_seen):,} held-out rows are left out of the score, as the model or an ancestor of it "
        "trains on them."
    )
    return data._replace(held_out=held_out.only(~is_seen), seen_rows=seen if is_complete else None)
