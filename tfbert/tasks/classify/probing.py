"""Few labels: the head is first fitted to the vectors of the frozen model, with that model's own pooling.

Fine-tuning then starts from a good answer, and no random head distorts what the model knows (Kumar et al., 2022).
"""

import dataclasses
from typing import TYPE_CHECKING

from tfbert.console import log
from tfbert.errors import UserError
from tfbert.modeling import ModelFolder
from tfbert.modeling.mean_pooling import start_as_mean, with_mean_pooling
from tfbert.modeling.sentence_modules import has_modules
from tfbert.modeling.starting_point import StartingPoint
from tfbert.tasks.classify.finishing import most_rows
from tfbert.tasks.classify.linear import probe
from tfbert.tasks.classify.model import ClassifyModel
from tfbert.tasks.classify.one_class import OneClass
from tfbert.tasks.classify.vectors import VectorReader
from tfbert.tasks.rows import RowExamples
from tfbert.training import Trainer

if TYPE_CHECKING:
    from tfbert.tasks.classify.task import Classify

EPOCHS = 4
_FEW_ROWS = 4096


def is_probed(task: "Classify", start: StartingPoint) -> bool:
    """By default, a run is if it has few texts and starts from a sentence model."""
    before = task.starting_head(start)
    if start.begun_from:
        return bool(before.probed)
    can_be = bool(start.folder) and not before and isinstance(task.kind, OneClass) and not task.head.text_pair
    if task.settings.probe and not can_be:
        raise UserError("--probe is for single texts of one class each, from a model that is no classifier yet.")
    if task.settings.probe is not None or not (can_be and start.folder):
        return bool(task.settings.probe)
    return has_modules(start.folder.path) and sum((task.head.label_counts or {}).values()) <= _FEW_ROWS


def with_own_pooling(start: StartingPoint) -> StartingPoint:
    if start.begun_from or not start.folder or _pools_first_token(start.folder):
        return start
    return dataclasses.replace(start, config=with_mean_pooling(start.config))


def _pools_first_token(folder: ModelFolder) -> bool:
    try:
        return folder.modules.poolings == ("cls",)
    except UserError:  # It has modules that tfbert cannot follow. The mean serves any model.
        return False


def initialize(model: ClassifyModel, start: StartingPoint) -> None:
    """Gives the model weights with which its last layer reads the starting model's pooled vector."""
    assert start.folder
    added = model.encoder.blocks[start.folder.config.num_hidden_layers :]
    start.initialize(model, tuple(f"{layer.name}." for layer in (model.head, *added)))
    for layer in added:
        start_as_mean(layer)
    model.pass_vectors_through()


def fit_head(trainer: Trainer, train: RowExamples) -> None:
    model = trainer.objective
    ranks = trainer.communicator
    classes = len(model.description.labels)
    log.info("Fitting the head to the starting model's vectors, before anything else moves.")
    trainer.synchronize()
    vectors = VectorReader(model, ranks)(train.sample(most_rows(classes)))
    model.set_linear_head(ranks.on_rank_zero(lambda: probe(*vectors, classes), patient=True))
