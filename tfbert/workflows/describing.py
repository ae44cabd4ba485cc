"""What a run says of itself, in run.json and in its model's card."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfbert.config import TrainSettings
from tfbert.data.examples import StoredExamples
from tfbert.modeling import Card
from tfbert.modeling.folder import is_on_disk
from tfbert.modeling.starting_point import StartingPoint
from tfbert.run_folder import RunFolder
from tfbert.tasks import Task
from tfbert.tasks.teaching import Teacher
from tfbert.workflows.prepare import PreparedData
from tfbert.workflows.resolving import decisive_flags

_FILES_SHOWN = 20


def all_settings(task: Task, settings: TrainSettings) -> dict[str, Any]:
    return {name: value for group in (*settings, task.settings) for name, value in dataclasses.asdict(group).items()}


def run_details(data: PreparedData, settings: TrainSettings, workers: int, steps: int) -> dict[str, Any]:
    return {
        "task": data.task.name,
        "settings": all_settings(data.task, settings),
        "rules": data.task.rules,
        "workers": workers,
        "total_steps": steps,
        "data_fingerprint": data.train.store.fingerprint,
        "store": data.train.store.folder.name,
        "buckets": dataclasses.asdict(data.buckets),
        "lengths": data.train.histogram.tolist(),
    }


def model_card(data: PreparedData, settings: TrainSettings, steps: int, start: StartingPoint) -> Card:
    """Cards get published, so files and folders are named without the folders above them."""
    used = {"Training": _describe_data(data.train_files, data.train)}
    if data.held_out:
        chooses = settings.run.chooses_by_score
        use = "Scored, and also trained on" if data.is_training_score else "Held out"
        scored = _describe_data(data.eval_files or data.train_files, data.held_out)
        if data.seen_rows and not data.is_training_score:
            scored.append(f"{data.seen_rows:,} rows were trained on, and are left out of the scores")
        used[use + ", and used to choose the model" * chooses] = scored
    flags = decisive_flags(data.task, settings)
    origin = settings.model.init_from
    if origin and start.commit:
        origin = f"{origin.partition('@')[0]}@{start.commit}"
    elif origin and (is_on_disk(origin) or start.begun_from):
        path = RunFolder(origin).path.resolve()
        origin = path.parent.name if path.name == "model" and (path.parent / "run.json").is_file() else path.name
    stated = {name: value for name, value in flags.items() if value is not None}
    if isinstance(teacher := getattr(data.task, "teacher", None), Teacher):
        own = teacher.identity(settings.data.cache_dir)
        stated |= {"Teacher's fingerprint": own.pop("teacher")[:24], **own}
    return Card(origin, used, stated | {"Planned steps": steps})


def _describe_data(paths: Sequence[Path], examples: StoredExamples) -> list[str]:
    names = [path.name for path in paths[:_FILES_SHOWN]] or ["random tokens"]
    more = f" and {len(paths) - _FILES_SHOWN:,} more files" if paths[_FILES_SHOWN:] else ""
    return [", ".join(names) + more, examples.describe(), f"fingerprint {examples.store.fingerprint[:24]}"]
