"""From what the user calls a model, and the settings that they stated, to a task or a pipeline that uses it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tfbert.config import DataSettings, ExportSettings, InputSettings, JobSettings, Settings, flag, reading_defaults
from tfbert.config.tasks import OF_TEACHER
from tfbert.console import log
from tfbert.errors import UserError
from tfbert.modeling import ModelFolder
from tfbert.modeling.folder import find_model
from tfbert.modeling.sentence_modules import SentenceModules
from tfbert.readers.inputs import InputColumns
from tfbert.run_folder import RunFolder
from tfbert.serving import Served
from tfbert.serving.embedding import Embedding
from tfbert.serving.predictor import Predictor
from tfbert.tasks import TASKS, Embed, Task
from tfbert.tasks.embed.modules import usual_length
from tfbert.tasks.embed.predictor import EmbeddingPredictor


class TrainedModel(NamedTuple):
    folder: ModelFolder
    task: Task
    max_length: int | None  # None if neither the model nor the user says.


def task_of(folder: ModelFolder) -> type[Task] | None:
    return next((task for task in TASKS.values() if task.has_head(folder)), None)


def open_trained(
    name: str, given: Mapping[str, Any], folder: ModelFolder | None = None, kind: type[Task] | None = None
) -> TrainedModel:
    """A model with the task of its head, or of that `kind`.

    Settings that are not `given` are its run's, or else its config.json's.
    """
    folder, run = folder or find_model(name), RunFolder(name)
    folder.cased = given.get("cased")
    if (task_type := kind or task_of(folder)) is None:
        raise UserError(
            f"The weights of {name} have no head that tfbert knows. `tfbert finetune` can train one, "
            "and with --embed, `tfbert predict` and `tfbert evaluate` need none."
        )
    own = task_type.settings_type.names()
    if foreign := sorted(given.keys() - own - {"max_length", "cased"}):
        raise UserError(f"{flag(foreign[0])} does not apply to {name}, which is a {task_type.name} model.")
    values = task_type.settings_of(folder)
    if run.is_run:
        record = run.read_record()
        inherited = record["settings"].keys() - {*reading_defaults(task_type.settings_type), *OF_TEACHER}
        stated = {key: record["settings"][key] for key in inherited if flag(key) in record["identity"]}
        values |= {key: value for key, value in stated.items() if value is not None}
    if "mask_prob" in given:
        values.pop("eval_mask_prob", None)
    values |= given
    if "max_length" in values:
        folder.config.check_length(DataSettings(max_length=values["max_length"]).max_length)
    return TrainedModel(folder, task_type(task_type.settings_type.pick(values)).adopt(folder), values.get("max_length"))


def open_served(
    name: str, given: Mapping[str, Any], settings: ExportSettings, folder: ModelFolder | None = None
) -> Served:
    """Any model, also one with no head. `given` overrules the model's own settings."""
    folder = folder or find_model(name)
    vocabulary, has_head = (
        folder.vocabulary(given.get("cased")),
        task_of(folder) not in (None, Embed) and not settings.embed,
    )
    modules = _sentence_modules(folder, given, settings, required=not has_head)
    if has_head:
        _, task, max_length = open_trained(name, given, folder)
        served = task.served(folder, max_length, settings)._replace(modules=modules)
    else:
        if foreign := sorted(given.keys() - {"max_length", "cased"}):
            raise UserError(f"{flag(foreign[0])} does not apply to embeddings.")
        max_length = DataSettings(max_length=given.get("max_length", usual_length(modules, folder))).max_length
        folder.config.check_length(max_length)
        folder.load_whole(encoder := folder.family.encoder(folder.config))
        served = Served(encoder, vocabulary, Embedding(modules), max_length, settings, modules)
    if settings.pair is not None and served.pipeline.task != "classify":
        raise UserError("--pair and --no-pair are for classifiers.")
    if settings.was_given("max_entities") and not (served.pipeline.task == "tag" and settings.tokenizer):
        raise UserError("--max-entities is for taggers that take text.")
    if served.has_prompt and not settings.tokenizer:
        raise UserError('An export with --no-tokenizer cannot add a prompt. Give --prompt "", and let clients add it.')
    return served


def _sentence_modules(
    folder: ModelFolder, given: Mapping[str, Any], settings: ExportSettings, required: bool
) -> SentenceModules:
    """A model with a head is served by that head, whatever its modules are."""
    try:
        modules = folder.modules
    except UserError as error:
        if required:
            raise
        log.warning(f"{error} The signature `embed` goes by --pooling alone.")
        modules = SentenceModules()
    own = None if "max_length" in given else modules.max_length
    return modules._replace(max_length=own and min(own, folder.config.max_length)).overruled_by(
        settings, folder.name, folder.config.hidden_size
    )


def open_predictor(name: str, stated: Mapping[str, Any]) -> Predictor:
    """`stated` are the flags of `predict`."""
    settings, given = ExportSettings.pick(stated), without(stated, ExportSettings, JobSettings, InputSettings)
    folder = find_model(name)
    if settings.embed or task_of(folder) is Embed:
        return EmbeddingPredictor(open_served(name, given, settings, folder), "text_column" not in stated)
    if for_embeddings := sorted(stated.keys() & {"normalize", "prompt", "prompt_name", "dimensions"}):
        raise UserError(f"{flag(for_embeddings[0])} is for embeddings: add --embed.")
    folder, task, max_length = open_trained(name, given, folder)
    return task.predictor(folder, max_length, settings.top_k)


def input_columns(name: str, predictor: Predictor, stated: Mapping[str, Any]) -> InputColumns:
    """`stated` are the flags of `predict`. A predictor that does not name its inputs gets the records as they are."""
    settings, inputs, task = (
        InputSettings.pick(stated),
        getattr(predictor, "inputs", ()),
        getattr(predictor, "task", ""),
    )
    if settings.text_pair_column and len(inputs) == 1 and task != "classify":
        raise UserError(f"--text-pair-column does not apply: {name} takes one text to {task}.")
    if "top_k" in stated and task in ("qa", "tag", "embed"):
        log.warning(f"--top-k does nothing for {task}.{' --n-best lists several answers.' * (task == 'qa')}")
    begun = run.read_record()["settings"] if (run := RunFolder(name)).is_run else {}
    trained = [begun[key] for key in ("text_column", "text_pair_column") if begun.get(key)]
    # A number says nothing of where another file has its text.
    trained = [] if any(map(str.isdecimal, trained)) else trained[: len(inputs)]
    return InputColumns(inputs, settings, trained, isinstance(predictor, EmbeddingPredictor) and predictor.reads_titles)


def without(values: Mapping[str, Any], *groups: type[Settings]) -> dict[str, Any]:
    return {name: values[name] for name in values if not any(name in group.names() for group in groups)}
