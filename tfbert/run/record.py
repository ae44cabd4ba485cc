"""What a run says of itself, in run.json and in its model's card, and how a longer run takes a shorter one's place."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfbert import files
from tfbert.config import Role
from tfbert.config.phases import PHASE_SETTINGS
from tfbert.console import log
from tfbert.data.examples import StoredExamples
from tfbert.data.mixture import Mixture
from tfbert.errors import UserError
from tfbert.modeling import Card
from tfbert.modeling.folder import is_on_disk
from tfbert.modeling.starting_point import StartingPoint
from tfbert.run.optimizer import Schedule
from tfbert.run.phases import describe_phase
from tfbert.run.plan import Run
from tfbert.run.resolve import all_settings, decisive_flags, field_defaults
from tfbert.run.trained_rows import LISTS_ALL_ROWS, TrainedRows
from tfbert.run_folder import (
    LENGTH_FLAGS,
    RunFolder,
    checkpoint_folders,
    differences,
    first_total_steps,
    sound_index,
    step_of,
)
from tfbert.training.checkpoints import BestScore

_FILES_SHOWN = 20


def begin(
    phases: Sequence[Run], defaults: Mapping[str, Any], trained: TrainedRows, workers: int, folder: RunFolder
) -> bool:
    """Writes run.json for a new run, or makes the folder's run longer if that was asked. Returns whether it is done."""
    run = phases[-1]
    _lengthen_if_asked(run, folder)
    task = run.data.task
    store = run.data.train.store
    details = {
        "task": task.name,
        "settings": all_settings(task, run.settings),
        # With the fields' own among them, so that no later change of a default reaches this run.
        "task_defaults": field_defaults(task, Role.RESULT, Role.READING, Role.LOSS) | dict(defaults),
        "rules": task.rules.version,
        "workers": workers,
        "total_steps": run.steps,
        "data_fingerprint": store.fingerprint,
        "buckets": dataclasses.asdict(run.data.buckets),
        "lengths": run.data.train.histogram.tolist(),
        "starting_commit": run.start.commit,
        LISTS_ALL_ROWS: trained.is_complete,
    }
    if isinstance(run.data.train, Mixture):
        details["phases"] = [_record_of_phase(phase) for phase in phases]
    else:
        details["store"] = store.folder.name
    return folder.begin(run.identity, details, trained.as_file())


def _record_of_phase(run: Run) -> dict[str, Any]:
    assert isinstance(run.data.train, Mixture)
    settings = all_settings(run.data.task, run.settings)
    stores = [source.examples.store.folder.name if source.examples else None for source in run.data.train.sources]
    return {"first_step": run.span.start + 1, **{name: settings[name] for name in PHASE_SETTINGS}, "stores": stores}


def model_card(phases: Sequence[Run]) -> Card:
    """Cards get published, so files and folders are named without the folders above them."""
    run = phases[-1]
    data = run.data
    train_files = list(dict.fromkeys(path for phase in phases for path in phase.data.train_files))
    used = {"Training": _describe_data(train_files, data.train)}
    if data.held_out:
        use = "Scored, and also trained on" if data.is_training_score else "Held out"
        if run.settings.run.chooses_by_score:
            use += ", and used to choose the model"
        used[use] = _describe_data(data.eval_files or data.train_files, data.held_out)
        if data.seen_rows and not data.is_training_score:
            used[use].append(f"{data.seen_rows:,} rows were trained on, and are left out of the scores")
    if unlabelled := getattr(data.task, "unlabelled", None):
        used["Without labels"] = [unlabelled.describe()]
    flags = {name: value for name, value in decisive_flags(data.task, run.settings).items() if value is not None}
    if data.task.teacher:
        teacher = data.task.teacher.identity(run.settings.data.cache_dir)
        flags |= {"Teacher's fingerprint": teacher.pop("teacher")[:24], **teacher}
    if len(phases) > 1:
        flags |= {f"Phase {phase.span.phase}": describe_phase(phase, phases) for phase in phases}
    return Card(_origin(run.settings.model.init_from, run.start), used, flags | {"Planned steps": run.steps})


def _origin(name: str | None, start: StartingPoint) -> str | None:
    """What the card calls the starting model."""
    if name and start.commit:
        return f"{name.partition('@')[0]}@{start.commit}"
    if not (name and (is_on_disk(name) or start.begun_from)):
        return name
    path = RunFolder(name).path.resolve()
    is_of_a_run = path.name == "model" and (path.parent / "run.json").is_file()
    return path.parent.name if is_of_a_run else path.name


def _describe_data(paths: Sequence[Path], examples: StoredExamples) -> list[str]:
    names = [path.name for path in paths[:_FILES_SHOWN]] or ["random tokens"]
    more = f" and {len(paths) - _FILES_SHOWN:,} more files" if paths[_FILES_SHOWN:] else ""
    return [", ".join(names) + more, examples.describe(), f"fingerprint {examples.store.fingerprint[:24]}"]


def _lengthen_if_asked(run: Run, folder: RunFolder) -> None:
    """Follows more --steps or --epochs. A kill leaves the shorter run or the longer one, and the model with either."""
    if not folder.resumes(run.identity):
        return
    record = folder.read_record()
    asked = {name: run.identity[name] for name in LENGTH_FLAGS}
    changes = differences(record["identity"], asked)
    before = record["total_steps"]
    if not changes or run.steps == before:
        return
    advice = f"Choose another --output (--init-from {folder.path} starts from its weights)."
    if run.steps < _fewest_steps(folder):
        raise UserError(f"{folder.path} holds a run of {before:,} steps, which cannot get shorter: {changes}. {advice}")
    folder.require_same_reading(run.data.train.histogram.tolist())
    checkpoint, index = _checkpoint_to_go_on_from(run, min(before, run.steps), folder, advice)
    if BestScore(**index.get("standing", {})).has_run_out_of(run.settings.run.patience):
        raise UserError(f"{folder.path} ran out of --patience, so a longer run would stop at the same step. {advice}")

    for later in reversed(checkpoint_folders(folder.checkpoints)):
        if step_of(later) > step_of(checkpoint):
            files.discard(later)
    folder.lengthen(asked, run.steps)
    kept = " Its model stays until there is a new one." if folder.model.is_dir() else ""
    change = "longer" if run.steps > before else "shorter"
    log.info(f"Making the run {change}, from {before:,} steps to {run.steps:,}.{kept}")


def _fewest_steps(folder: RunFolder) -> int:
    """Steps that were added to a run can be taken back for as long as it has not taken them."""
    record = folder.read_record()
    done = [step_of(path) for path in checkpoint_folders(folder.checkpoints)]
    return record["total_steps"] if folder.finished else max([first_total_steps(record), *done])


def _checkpoint_to_go_on_from(run: Run, steps: int, folder: RunFolder, advice: str) -> tuple[Path, dict[str, Any]]:
    """The newest sound checkpoint and its index. Under wsd, one from before the decay of `steps` comes first."""
    settings = run.settings.optimizer
    newest_first = checkpoint_folders(folder.checkpoints)[::-1]
    is_wsd = settings.schedule == "wsd"
    decays = settings.decay_power or run.identity.get("--final-mask-prob")
    last_shared = Schedule.of(settings, steps, run.schedule.start).hold_end if decays else steps
    shared = [path for path in newest_first if step_of(path) <= last_shared]
    for path in [*shared, *newest_first] if is_wsd else newest_first:
        index = sound_index(path)
        if not index:
            continue
        if path not in shared:
            log.warning(
                f"After step {step_of(path):,} the schedule jumps to that of the new length, so the result may not be "
                "that of a run that was so long from the start. "
                + ("There is no checkpoint from before the decay." if is_wsd else "With --schedule wsd it would be.")
            )
        return path, index
    raise UserError(f"{folder.path} has no sound checkpoint, so it cannot be made longer. {advice}")
