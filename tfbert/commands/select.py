"""Picks the rows most worth labelling: those of which a classifier is unsure, and which are unlike each other."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfbert import writers
from tfbert.commands.flags import overrides_in
from tfbert.commands.models import open_trained
from tfbert.commands.predict import Answered, arrow_types, as_plain_json, predict
from tfbert.config import ExportSettings, SelectSettings
from tfbert.console import log
from tfbert.data.hold_out import hash_of
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.readers.inputs import Source
from tfbert.run import trained_rows
from tfbert.serving.predictor import Predictor
from tfbert.tasks.classify.pipeline import MarginPipeline
from tfbert.tasks.classify.task import Classify

_CANDIDATES_A_ROW = 10


def select(name: str, source: Source, given: Mapping[str, Any], ranks: Communicator) -> list[dict[str, Any]]:
    """The chosen rows as they were read, the least sure first. Rank 0 also writes them to --output.

    The least sure of all are clustered, and each cluster gives its most central one (Zhdanov, 2019).
    """
    settings = SelectSettings.pick(given)
    count = settings.count
    with ranks.together(patient=True):
        folder, task, max_length = open_trained(name, overrides_in("select", given))
        if not isinstance(task, Classify) or task.head.is_regression:
            raise UserError(f"{name} gives no classes. Train a first model with `tfbert finetune classify`.")
        served = task.served(folder, max_length or folder.config.max_length, ExportSettings())
        inputs = served.pipeline.inputs
        served = served._replace(pipeline=MarginPipeline(inputs, task.head.is_multi_label))
        predictor = Predictor(served, lambda record: task.texts_in(record, inputs))
        # A student has also trained on texts without labels.
        known = set() if task.head.distilled else set(trained_rows.text_hashes_of_model(task, folder).tolist())
    candidates = _least_sure(predict(name, predictor, source, given, ranks), _CANDIDATES_A_ROW * count, known)
    chosen = ranks.on_rank_zero(lambda: _most_unlike(candidates, count), patient=True)
    rows = [candidates[place].record.fields for place in chosen]
    if settings.output and ranks.rank == 0:
        writers.write_rows(Path(settings.output), rows, arrow_types(source))
        log.info(f"Wrote {len(rows):,} row(s) to {settings.output}.")
    return [as_plain_json(row) for row in rows]


def _least_sure(answers: Iterable[Answered], count: int, known: set[int]) -> list[Answered]:
    """Each text counts once, and none that is empty or whose hash is `known`. Only so many are kept in memory."""

    def fewest(found: dict[int, Answered]) -> dict[int, Answered]:
        return dict(sorted(found.items(), key=lambda pair: (pair[1].answer["margin"], pair[0]))[:count])

    kept: dict[int, Answered] = {}
    labelled = 0
    for found in answers:
        texts = [str(found.record.fields[column] or "") for column in found.read]
        if "error" in found.answer or not "".join(texts).strip():
            continue
        key = hash_of(texts)
        if key in known:
            labelled += 1
        else:
            kept.setdefault(key, found)
        if len(kept) > 2 * count:
            kept = fewest(kept)
    if labelled:
        log.info(f"{labelled:,} row(s) are left out, as the model was trained on them.")
    return list(fewest(kept).values())


def _most_unlike(candidates: Sequence[Answered], count: int) -> list[int]:
    from sklearn import cluster, exceptions, preprocessing

    if not candidates:
        raise UserError("The input has no text that is left to label.")
    if len(candidates) <= count:
        if len(candidates) < count:
            log.warning(f"The input has only {len(candidates):,} distinct text(s) that are left to label.")
        return list(range(len(candidates)))
    vectors = np.array([found.answer["vector"] for found in candidates], np.float64)
    points = preprocessing.normalize(vectors - vectors.mean(0))
    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):  # Of equal vectors.
        clusters = cluster.KMeans(count, n_init=1, random_state=0).fit(points)
    distances = np.linalg.norm(points - clusters.cluster_centers_[clusters.labels_], axis=1).round(4)  # Two always tie.
    by_distance = np.argsort(distances, kind="stable")
    central = by_distance[np.unique(clusters.labels_[by_distance], return_index=True)[1]]
    others = np.setdiff1d(np.arange(len(points)), central)[: count - len(central)]
    return sorted([*central.tolist(), *others.tolist()])
