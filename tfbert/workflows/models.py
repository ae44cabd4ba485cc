"""From what the user calls a model, and the settings that they stated, to a task or a pipeline that uses it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tfbert.config import DataSettings, ExportSettings, JobSettings, ReadingSettings, Settings, flag, reading_defaults
from tfbert.errors import UserError
from tfbert.modeling import ModelFolder
from tfbert.modeling.folder import find_model
from tfbert.run_folder import RunFolder
from tfbert.serving import Served
from tfbert.serving.pipeline import Embedding
from tfbert.serving.predictor import GraphPredictor, Predictor
from tfbert.tasks import TASKS, Task


class TrainedModel(NamedTuple):
    folder: ModelFolder
    task: Task
    max_length: int | None  # None if neither the model nor the user says.


def task_of(folder: ModelFolder) -> type[Task] | None:
    return next((task for task in TASKS.values() if task.has_head(folder)), None)


def open_trained(name: str, given: Mapping[str, Any], folder: ModelFolder | None = None) -> TrainedModel:
    """A model with the task of its head. Settings that are not `given` are its run's, or else its config.json's."""
    folder, run = folder or find_model(name), RunFolder(name)
    folder.cased = given.get("cased")
    if (task_type := task_of(folder)) is None:
        raise UserError(
            f"The weights of {name} have no head that tfbert knows. `tfbert finetune` can train one, "
            "and `tfbert predict --embed` needs none."
        )
    own = task_type.settings_type.names()
    if foreign := sorted(given.keys() - own - {"max_length", "cased"}):
        raise UserError(f"{flag(foreign[0])} does not apply to {name}, which is a {task_type.name} model.")
    values = task_type.settings_of(folder)
    if run.is_run:
        record = run.read_record()
        inherited = record["settings"].keys() - reading_defaults(task_type.settings_type).keys()
        stated = {key: record["settings"][key] for key in inherited if flag(key) in record["identity"]}
        values |= {key: value for key, value in stated.items() if value is not None}
    values |= given
    if "max_length" in values:
        folder.config.check_length(DataSettings(max_length=values["max_length"]).max_length)
    return TrainedModel(folder, task_type(task_type.settings_type.pick(values)).adopt(folder), values.get("max_length"))


def open_served(name: str, given: Mapping[str, Any], settings: ExportSettings) -> Served:
    """Any model, also one with no head. `given` overrules the model's own settings."""
    folder = find_model(name)
    vocabulary = folder.vocabulary(given.get("cased"))
    if task_of(folder) and not settings.embed:
        _, task, max_length = open_trained(name, given, folder)
        served = task.served(folder, max_length, settings)
    else:
        if foreign := sorted(given.keys() - {"max_length", "cased"}):
            raise UserError(f"{flag(foreign[0])} does not apply to embeddings.")
        own = folder.content.get("tfbert_max_length", folder.config.max_position_embeddings)
        max_length = DataSettings(max_length=given.get("max_length", own)).max_length
        folder.config.check_length(max_length)
        folder.load_whole(encoder := folder.family.encoder(folder.config))
        served = Served(encoder, vocabulary, Embedding(settings.pooling), max_length, settings)
    if settings.pair is not None and served.pipeline.task != "classify":
        raise UserError("--pair and --no-pair are for classifiers.")
    return served


def open_predictor(name: str, stated: Mapping[str, Any]) -> Predictor:
    """`stated` are the flags of `predict`."""
    settings, given = ExportSettings.pick(stated), without(stated, ExportSettings, JobSettings, ReadingSettings)
    if settings.embed:
        return GraphPredictor(open_served(name, given, settings))
    folder, task, max_length = open_trained(name, given)
    return task.predictor(folder, max_length, settings.top_k)


def export(name: str, output: str | Path, stated: Mapping[str, Any]) -> Path:
    """Adds a version of the SavedModel to `output`. `stated` are the flags of `export`."""
    from tfbert.serving.saved_model import export_model  # It brings gRPC's protos, which predicting does not need.

    return export_model(open_served(name, without(stated, ExportSettings), ExportSettings.pick(stated)), output)


def without(values: Mapping[str, Any], *groups: type[Settings]) -> dict[str, Any]:
    return {name: values[name] for name in values if not any(name in group.names() for group in groups)}
