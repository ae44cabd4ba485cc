"""From what the user calls a model, and the settings that overrule its own, to a task or a pipeline that uses it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tfbert.commands.flags import overrides_in
from tfbert.config import ComputeSettings, ExportSettings, Role, flag
from tfbert.config.defaults import auto_precision
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.distributed.devices import all_have_bfloat16
from tfbert.errors import UserError
from tfbert.formats.beir import is_beir
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.folder import find_model
from tfbert.modeling.sentence_modules import SentenceModules
from tfbert.run_folder import RunFolder
from tfbert.serving import Served
from tfbert.serving.embedding import Embedding
from tfbert.tasks import BUILT_IN, TASKS
from tfbert.tasks.base import Task
from tfbert.tasks.embed.task import Embed
from tfbert.tasks.head import Head
from tfbert.tasks.rerank.task import Rerank

_OF_ANY_MODEL = {"max_length", "cased"}


class TrainedModel(NamedTuple):
    folder: ModelFolder
    task: Task
    max_length: int | None  # None if neither the model nor the user says.


def task_of(folder: ModelFolder) -> type[Task] | None:
    """The task that config.json names, or for a model from elsewhere, the first whose head the weights have."""
    named = Head.from_config(folder.content).task
    if named and named not in TASKS:
        raise UserError(
            f"{folder.name} is a model of the task {named!r}, which is not installed. Install the package that has "
            f"it, or in Python set tfbert.tasks.TASKS[{named!r}]. --embed needs no task."
        )
    # transformers keeps the name in config.json when it gives a model another head, so the weights must agree.
    candidates = (TASKS[name] for name in filter(None, [named, *BUILT_IN]))
    return next((task for task in candidates if task.has_head(folder)), None)


def open_trained(
    name: str, overrides: Mapping[str, Any], folder: ModelFolder | None = None, task_type: type[Task] | None = None
) -> TrainedModel:
    """A model with the task of its head. Settings that are not in `overrides` are its run's, or its config.json's."""
    folder = folder or find_model(name)
    folder.cased = overrides.get("cased")
    task_type = task_type or task_of(folder)
    if task_type is None:
        raise UserError(
            f"The weights of {name} have no head that tfbert knows. `tfbert finetune` can train one, "
            "and with --embed, `tfbert predict` and `tfbert evaluate` need none."
        )
    fields = task_type.settings_type.fields()
    if foreign := sorted(overrides.keys() - fields.keys() - _OF_ANY_MODEL):
        raise UserError(f"{flag(foreign[0])} does not apply to {name}, which is a {task_type.name} model.")
    values = task_type.settings_of(folder)
    run = RunFolder(name)
    if run.is_run:
        begun = run.read_record()["settings"]
        inherited = ["max_length", *(key for key, setting in fields.items() if setting.option.role is Role.RESULT)]
        values |= {key: begun[key] for key in inherited if begun.get(key) is not None}
    if "mask_prob" in overrides:
        values.pop("eval_mask_prob", None)
    values |= overrides
    if "max_length" in values:
        folder.config.check_length(values["max_length"])
    task = task_type(task_type.settings_type.pick(values))
    return TrainedModel(folder, task.for_model(folder), values.get("max_length"))


def open_to_score(name: str, command: str, given: Mapping[str, Any]) -> TrainedModel:
    """A model as `evaluate` and `compare` take it. On a BEIR folder it reranks if it can, and otherwise embeds."""
    folder = find_model(name)
    is_search = any(map(is_beir, given.get("eval", ())))
    task_type: type[Task] | None = None
    if not given.get("embed") and (
        given.keys() & {"retriever", "candidates"} or (is_search and Rerank.has_one_output(folder))
    ):
        task_type = Rerank
    elif given.get("embed") or is_search:
        task_type = Embed
    model = open_trained(name, overrides_in(command, given), folder, task_type)
    if model.task.name == "pretrain":
        log.info("It is scored as a masked language model. To score its vectors on pairs, give --embed.")
    return model


def choose_precision(
    given: Mapping[str, Any], config: EncoderConfig, ranks: Communicator, is_short: bool = False
) -> str:
    """What a command's --precision comes to. A short request stays in float32. Every rank must call it."""
    precision = ComputeSettings.pick(given).precision
    if precision != "auto":
        return precision
    precision = "float32" if is_short else auto_precision(config.hidden_size, all_have_bfloat16(ranks))
    if precision != "float32":
        log.info(f"Computing in {precision}. --precision float32 is slower, and gives the digits of an export.")
    return precision


def gives_embeddings(folder: ModelFolder, settings: ExportSettings) -> bool:
    return settings.embed or task_of(folder) is Embed


def open_served(
    name: str, overrides: Mapping[str, Any], settings: ExportSettings, folder: ModelFolder | None = None
) -> Served:
    """Any model as it is exported. One without a head gives embeddings."""
    folder = folder or find_model(name)
    vocabulary = folder.vocabulary(overrides.get("cased"))
    has_head = not gives_embeddings(folder, settings) and task_of(folder) is not None
    modules = _sentence_modules(folder, overrides, settings, required=not has_head)
    if has_head:
        _, task, max_length = open_trained(name, overrides, folder)
        served = task.exported(folder, max_length or folder.config.max_length, settings)._replace(modules=modules)
    else:
        if foreign := sorted(overrides.keys() - _OF_ANY_MODEL):
            raise UserError(f"{flag(foreign[0])} does not apply to embeddings.")
        length = overrides.get("max_length") or Embed.settings_of(folder)["max_length"]
        folder.config.check_length(length)
        encoder = folder.family.encoder(folder.config)
        folder.load_whole(encoder)
        served = Served(encoder, vocabulary, Embedding(modules), length, settings, modules)
    if (
        settings.pair is not None
        and served.pipeline.task != "classify"
        and not (settings.pair and task_of(folder) is Rerank)
    ):
        raise UserError("--pair and --no-pair are for classifiers.")
    if "max_entities" in settings.given and not (served.pipeline.task == "tag" and settings.tokenizer):
        raise UserError("--max-entities is for taggers that take text.")
    if served.has_prompt and not settings.tokenizer:
        raise UserError('An export with --no-tokenizer cannot add a prompt. Give --prompt "", and let clients add it.')
    return served


def _sentence_modules(
    folder: ModelFolder, overrides: Mapping[str, Any], settings: ExportSettings, required: bool
) -> SentenceModules:
    """How the model embeds. Modules that tfbert cannot follow do not stop a model that is served by its head."""
    try:
        modules = folder.modules
    except UserError as error:
        if required:
            raise
        log.warning(f"{error} The signature `embed` goes by --pooling alone.")
        modules = SentenceModules()
    own_length = None if "max_length" in overrides else modules.max_length
    modules = modules._replace(max_length=own_length and min(own_length, folder.config.max_length))
    return modules.overruled_by(settings, folder.name, folder.config.hidden_size)
