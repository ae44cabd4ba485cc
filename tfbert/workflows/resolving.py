"""The first stage of a run: what was asked for, with every default filled in and the starting model found."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tfbert.config import TrainSettings, flag, reading_defaults
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.modeling.folder import ModelFolder, is_on_disk
from tfbert.modeling.starting_point import ADDED_KEY, VOCABULARY_KEY, WEIGHTS_KEY, Outline, StartingPoint
from tfbert.run_folder import RunFolder, differences
from tfbert.tasks import Task
from tfbert.workflows.preflight import refuse_own_files_as_data


class Request(NamedTuple):
    task: Task  # It has no head yet.
    settings: TrainSettings
    defaults: dict[str, Any]  # Those of the task's that the run goes by.
    start: StartingPoint
    identity: dict[str, Any]  # All that decides the result, except the data.
    chooses_batching: bool = False  # Whether packing may take the place of buckets, where it is faster.
    record: Mapping[str, Any] = {}  # The run.json of a run that has begun.


def resolve(task: Task, settings: TrainSettings, ranks: Communicator, folder: RunFolder) -> Request:
    record = ranks.on_rank_zero(lambda: folder.read_record() if folder.has_progress else {})
    defaults = ranks.on_rank_zero(lambda: _defaults(task, settings, record))
    # A recipe may have had another precision when the run began, and the batching may have been chosen then.
    begun = {name: value for name, value in record.get("settings", {}).items() if name in ("precision", "batching")}
    with ranks.together(patient=True):
        settings = _with_defaults(settings, defaults | begun)
        settings.optimizer.refuse_idle_flags()
    start = _starting_point(settings, record, ranks, folder)
    with ranks.together(patient=True):
        if record.get("task") != task.name:
            defaults |= task.defaults_from(start, settings)
            settings = _with_defaults(settings, defaults)
        start.config.check_length(settings.data.max_length)
        task = task.suited_to(start, defaults)
        task.refuse_unsuitable(settings)
        task.rules = record.get("rules", 1) if record else task.rules
        task.begun_store = record.get("store") or record.get("data_fingerprint", "")[:24]
        refuse_own_files_as_data(settings)
        identity = {"task": task.name, **decisive_flags(task, settings), **start.identity(settings.data.cache_dir)}
        identity |= task.own_identity(settings.data.cache_dir)
        if ranks.rank == 0:  # What can be refused now should not wait until the data is prepared.
            folder.resumes(identity)
    if suited := _from_preset(task, settings, defaults):
        chosen = f"of --model {settings.model.model}" if settings.model.model else "for this model"
        log.info(f"The defaults {chosen}: {suited}")
    # These may change when a run resumes, but they decide when and how the ranks communicate.
    shared = {name: getattr(settings.run, name) for name in ("eval_every", "checkpoint_every")}
    shared["compress_allreduce"] = settings.compute.compress_allreduce
    # A task from elsewhere may read the vectors of padding, which packing does not compute.
    is_ours = type(task).__module__.startswith("tfbert.")
    is_told = any(map(settings.batch.was_given, ("batching", "num_buckets", "bucket_ratio")))
    chooses = is_ours and not (is_told or record or "batching" in defaults)
    require_same_run(ranks, identity | {flag(name): value for name, value in shared.items()} | {"batching": chooses})
    return Request(task, settings, defaults, start, identity, chooses, record)


def _with_defaults(settings: TrainSettings, defaults: Mapping[str, Any]) -> TrainSettings:
    return TrainSettings._make(group.with_defaults(defaults) for group in settings)


def _starting_point(
    settings: TrainSettings, record: dict[str, Any], ranks: Communicator, folder: RunFolder
) -> StartingPoint:
    """A run that has begun never asks Hugging Face again, and does without a folder that is gone or incomplete."""
    model, begun = settings.model, record.get("identity", {})
    resolve_once = functools.cache(lambda: StartingPoint.resolve(model, settings.data, checks_length=False))

    def is_still_there() -> bool:
        if (path := Path(str(model.init_from)).expanduser()).joinpath("config.json").is_file():
            ModelFolder(path)  # A model of another kind, or of a newer format, has taken its place if this fails.
        try:
            now = resolve_once().identity(settings.data.cache_dir) if is_on_disk(str(model.init_from)) else None
        except UserError:
            return False
        # A record without this key is from when added tokens were split into pieces. Such a run goes on splitting them.
        if now and ADDED_KEY not in begun and now[WEIGHTS_KEY] == begun[WEIGHTS_KEY]:
            return now[VOCABULARY_KEY] == begun[VOCABULARY_KEY]
        return bool(now)

    def find_checkpoint() -> tuple[Path, Outline] | None:
        is_same_name = begun.get(WEIGHTS_KEY) and model.init_from == record["settings"].get("init_from")
        if not is_same_name or (model.add_tokens and ADDED_KEY not in begun) or is_still_there():
            return None
        try:
            checkpoint = folder.newest_model(quietly=True)
        except UserError:  # Restoring will say what is wrong.
            return None
        return checkpoint, Outline.of(checkpoint)

    found = ranks.on_rank_zero(find_checkpoint, patient=True)
    with ranks.together(patient=True):
        if not found:
            return resolve_once()
        checkpoint, outline = found
        path = outline.as_folder() if ranks.rank else checkpoint
        return StartingPoint.resumed(path, model, begun[WEIGHTS_KEY], record.get("starting_commit"))


def _from_preset(task: Task, settings: TrainSettings, defaults: Mapping[str, Any]) -> str:
    """As flags: the defaults in force that are not the task's own."""
    left_out = {name for group in (*settings, task.settings) for name in group.names() if not group.was_given(name)}
    names = sorted(name for name in left_out.intersection(defaults) if defaults[name] != task.defaults.get(name))
    return " ".join(f"{flag(name)} {defaults[name]}" for name in names)


def decisive_flags(task: Task, settings: TrainSettings) -> dict[str, Any]:
    values = {name: value for group in (*settings, task.settings) for name, value in group.decisive().items()}
    values |= {name: getattr(task.settings, name) for name in reading_defaults(task.settings)}
    return {flag(name): value for name, value in values.items()}


def _defaults(task: Task, settings: TrainSettings, record: dict[str, Any]) -> dict[str, Any]:
    """The task's defaults, or for a run that has begun, those that it began with."""
    usual = {field.name: field.default for group in (*settings, task.settings) for field in dataclasses.fields(group)}
    if unknown := sorted(task.defaults.keys() - usual.keys()):
        raise UserError(f"The {task.name} task has a default for {unknown[0]!r}, which is no setting.")
    if record.get("task") != task.name:
        return task.defaults_for(settings.data, settings.model, settings.batch, settings.optimizer)
    if "task_defaults" in record:
        return {name: usual[name] for name in task.defaults} | record["task_defaults"]
    # Such a record is from when `tfbert.train` went by the fields' own defaults.
    kept = {name: usual[name] for name in task.defaults if record["settings"].get(name, usual[name]) == usual[name]}
    for name, value in kept.items():
        log.info(f"Unless it is given, {flag(name)} stays {value}, as when this run began.")
    return {**task.defaults, **kept}


def require_same_run(ranks: Communicator, own: dict[str, Any]) -> None:
    for rank, theirs in enumerate(everyone := ranks.gather(own)):
        if changes := differences(everyone[0], theirs):
            raise UserError(f"Rank {rank} was given another run than rank 0: {changes}.", on_all_ranks=True)
