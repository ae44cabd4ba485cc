"""The first stage of a run: every default is filled in, and the starting model is found.

A setting's value is the first of: the user's; that with which the run began; the task's default, which may depend on
the preset or the starting model; and its field's own.
"""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import nth

from tfbert import migrations
from tfbert.config import OptimizerSettings, Role, Settings, TrainSettings, flag
from tfbert.config.defaults import auto_precision
from tfbert.config.phases import PHASE_SETTINGS, Phase
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.distributed.devices import all_have_bfloat16
from tfbert.errors import UserError
from tfbert.modeling.folder import ModelFolder, is_on_disk
from tfbert.modeling.starting_point import ADDED_KEY, VOCABULARY_KEY, WEIGHTS_KEY, Outline, StartingPoint
from tfbert.run.request import Request, refuse_own_files_as_data
from tfbert.run_folder import RunFolder, differences
from tfbert.tasks.base import Task
from tfbert.tracking import check_tracker

_CHOSEN_ONCE = ("precision", "batching")  # The devices or the plan have chosen them when a run began.
_TEACHER_PRECISION = "teacher_precision"  # Kept among a run's defaults, although it is no setting.
# These may change when a run resumes, but they decide when and how the ranks communicate.
_ALIKE_ON_ALL_RANKS = ("eval_every", "checkpoint_every", "compress_allreduce")


class Resolved(NamedTuple):
    """A run, or one of its phases."""

    task: Task  # With its own settings. It has no head yet.
    settings: TrainSettings
    given: frozenset[str]  # The names of the settings that came from the user.
    defaults: dict[str, Any]  # Those that came from the task, the preset or the starting model.
    start: StartingPoint
    identity: dict[str, Any]  # All that decides the result, except the data.
    may_pack: bool  # Whether packing may take the place of buckets, where it is faster.
    record: Mapping[str, Any]  # The run.json of a run that has begun, or else empty.
    phase: int = 0  # Counts from 1 in a run that has `phases:`.
    begins_schedule: bool = True
    has_own_length: bool = False


def resolve(task: Task, request: Request, ranks: Communicator, folder: RunFolder) -> list[Resolved]:
    """Each phase of the run. The last one's settings decide the defaults of all."""
    record = ranks.on_rank_zero(lambda: folder.read_record() if folder.has_progress else {})
    has_begun = record.get("task") == task.name
    kept = {name: record["settings"][name] for name in _CHOSEN_ONCE if name in record.get("settings", {})}
    if request.given.get("precision") == "auto":  # It leaves the choice open, as no flag does.
        request = request._replace(given={name: value for name, value in request.given.items() if name != "precision"})
    has_bfloat16 = all_have_bfloat16(ranks)
    with ranks.together(patient=True):
        defaults = _begun_defaults(task, record) if has_begun else task.defaults_for(request.given)
        _, settings = with_defaults(task, request, defaults | kept)
        settings.optimizer.refuse_idle_flags()
    origin = _starting_point(settings._replace(data=request.for_the_model(settings.data)), record, ranks, folder)
    with ranks.together(patient=True):
        start = origin.with_rotary_base(settings.model.global_rope_theta)
        if not has_begun:
            defaults |= task.defaults_from(start, field_defaults(task) | request.values(defaults))
        task, settings = with_defaults(task, request, defaults | kept)
        if settings.compute.precision == "auto":
            settings = _with_precision(settings, auto_precision(start.config.hidden_size, has_bfloat16))
        task.reading.rules = migrations.rules_of(record)
        start.config.check_length(request.for_the_model(settings.data).max_length)
        task = task.for_run(start, settings)
        if task.teacher:
            if not has_begun and request.given.get("precision") != "float32":
                defaults[_TEACHER_PRECISION] = auto_precision(task.teacher.folder.config.hidden_size, has_bfloat16)
            task.teacher.precision = defaults.get(_TEACHER_PRECISION, "float32")
        refuse_own_files_as_data(settings, request.given.get("unlabelled", ()))
        cache = settings.data.cache_dir
        identity = {
            "task": task.name,
            **decisive_flags(task, settings),
            **start.identity(cache),
            **task.identity(cache),
        }
        if start.begun_from:  # Its checkpoint has the architecture that is trained, and not that of its start.
            identity["architecture"] = record["identity"]["architecture"]
        if ranks.rank == 0:  # What can be refused now should not wait until the data is prepared.
            folder.resumes(identity)
            check_tracker(settings.run)
    _tell_defaults(task, settings, {name: defaults[name] for name in defaults.keys() - request.given.keys() - {*kept}})
    if settings.compute.precision == "bfloat16" and not has_bfloat16:
        settings = _without_emulation(settings, "precision" in request.given)
    may_pack = _may_pack(request.given, defaults, record)
    values = all_settings(task, settings)
    require_same_run(
        ranks, identity | {flag(name): values[name] for name in _ALIKE_ON_ALL_RANKS} | {"choice of batching": may_pack}
    )
    run = Resolved(task, settings, frozenset(request.given), defaults, start, identity, may_pack, record)
    with ranks.together():
        return [_resolve_phase(run, origin, phase, number) for number, phase in enumerate(request.phases, 1)] or [run]


def _may_pack(given: Mapping[str, Any], defaults: Mapping[str, Any], record: Mapping[str, Any]) -> bool:
    return not (given.keys() & {"batching", "num_buckets", "bucket_ratio"} or record or "batching" in defaults)


def _resolve_phase(run: Resolved, origin: StartingPoint, phase: Phase, number: int) -> Resolved:
    begun = nth(run.record.get("phases", ()), number - 1)
    kept = {"batching": begun["batching"]} if begun else {}
    task, settings = with_defaults(run.task, Request(phase.given), run.defaults | kept)
    settings = settings._replace(compute=run.settings.compute)
    settings.optimizer.refuse_idle_flags()
    start = origin.with_rotary_base(settings.model.global_rope_theta)
    task = task.for_run(start, settings)
    flags = decisive_flags(task, settings)
    return run._replace(
        task=task,
        settings=settings,
        given=frozenset(phase.given),
        start=start,
        identity=run.identity | {name: flags[name] for name in map(flag, PHASE_SETTINGS) if name in flags},
        may_pack=_may_pack(phase.given, run.defaults, run.record),
        phase=number,
        begins_schedule=phase.begins_schedule,
        has_own_length=phase.has_own_length,
    )


def with_defaults(task: Task, request: Request, defaults: Mapping[str, Any]) -> tuple[Task, TrainSettings]:
    """The task with its own settings, and those of the run."""
    if unknown := sorted(task.defaults.keys() - field_defaults(task).keys()):
        raise UserError(f"The {task.name} task has a default for {unknown[0]!r}, which is no setting.")
    values = request.values(defaults)
    values["learning_rate"] = OptimizerSettings.pick(values).peak_rate
    task = task.with_settings(task.settings_type.pick(values))
    task.given = request.given.keys()
    return task, TrainSettings.pick(values)


def _with_precision(settings: TrainSettings, precision: str) -> TrainSettings:
    return settings._replace(compute=dataclasses.replace(settings.compute, precision=precision))


def _without_emulation(settings: TrainSettings, is_given: bool) -> TrainSettings:
    """The settings of a run in bfloat16 on devices that lack it. Its identity stays, so it can go back to others."""
    lack = "A worker's device has no native bfloat16"
    if is_given:
        log.warning(f"{lack}, which makes it slow. Leave out --precision, and the run computes in float32.")
        return settings
    log.warning(f"{lack}, so this run goes on in float32.")
    return _with_precision(settings, "float32")


def field_defaults(task: Task, *roles: Role) -> dict[str, Any]:
    """The fields' own defaults, of all settings of a run of the task, or of those with one of the roles."""
    groups: list[type[Settings]] = [*TrainSettings.groups(), task.settings_type]
    fields = (setting for group in groups for setting in group.fields().values())
    return {setting.name: setting.default for setting in fields if not roles or setting.option.role in roles}


def all_settings(task: Task, settings: TrainSettings, *roles: Role) -> dict[str, Any]:
    return {name: value for group in (*settings, task.settings) for name, value in group.values(*roles).items()}


def decisive_flags(task: Task, settings: TrainSettings) -> dict[str, Any]:
    """The settings that make a run this run and no other."""
    values = all_settings(task, settings, Role.RESULT, Role.READING, Role.LOSS)
    return {flag(name): value for name, value in values.items()}


def require_same_run(ranks: Communicator, own: dict[str, Any]) -> None:
    everyone = ranks.gather(own)
    for rank, theirs in enumerate(everyone):
        if changes := differences(everyone[0], theirs):
            raise UserError(f"Rank {rank} was given another run than rank 0: {changes}.", on_all_ranks=True)


def _begun_defaults(task: Task, record: Mapping[str, Any]) -> dict[str, Any]:
    """Those with which the run began, as far as they are not the fields' own."""
    fields = field_defaults(task)
    begun = migrations.begun_defaults(record, fields, task.defaults)
    return {name: value for name, value in begun.items() if name not in fields or value != fields[name]}


def _tell_defaults(task: Task, settings: TrainSettings, defaults: Mapping[str, Any]) -> None:
    """Logs, as flags, the defaults in force that are not those of every run of the task."""
    names = sorted(name for name in defaults.keys() & field_defaults(task) if defaults[name] != task.defaults.get(name))
    if names:
        source = f"of --model {settings.model.model}" if settings.model.model else "for this model"
        log.info(f"The defaults {source}: {' '.join(f'{flag(name)} {defaults[name]}' for name in names)}")


def _starting_point(
    settings: TrainSettings, record: dict[str, Any], ranks: Communicator, folder: RunFolder
) -> StartingPoint:
    """A run that has begun never asks Hugging Face again, and does without a folder that is gone or incomplete."""
    model = settings.model
    begun = record.get("identity", {})
    resolve_once = functools.cache(lambda: StartingPoint.resolve(model, settings.data, checks_length=False))

    def is_still_there() -> bool:
        path = Path(str(model.init_from)).expanduser()
        if (path / "config.json").is_file():
            ModelFolder(path)  # This refuses a model of another kind, or of a newer format, that has taken its place.
        if not is_on_disk(str(model.init_from)):
            return False
        try:
            now = resolve_once().identity(settings.data.cache_dir)
        except UserError:
            return False
        # A record without this key is from when added tokens were split into pieces. Such a run goes on splitting them.
        if ADDED_KEY not in begun and now[WEIGHTS_KEY] == begun[WEIGHTS_KEY]:
            return now[VOCABULARY_KEY] == begun[VOCABULARY_KEY]
        return True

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
        path = outline.as_folder() if ranks.rank else checkpoint  # Only rank 0 may see the run folder.
        return StartingPoint.resumed(path, model, begun[WEIGHTS_KEY], record.get("starting_commit"))
