"""The run folder: what it is a run of, how far it has come, and who may write to it."""

import contextlib
import importlib.metadata
import json
import platform
import re
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfbert import files, locks, migrations, urls
from tfbert.console import log
from tfbert.errors import UserError
from tfbert.files import start_digest
from tfbert.storage.lease import Lease, Lineage, Records, RecordsOnDisk
from tfbert.version import __version__

FORMAT_VERSION = 1
CHECKPOINT_VERSION = 1
CHECKPOINT_INDEX = "checkpoint.json"
TRAINED_ROWS = "trained_rows.safetensors"
LENGTH_FLAGS = ("--steps", "--epochs")  # They are part of a run's identity, but may grow.
DETAILS = ("per_class", "confusions", "mistakes", "coverage_curve")  # What eval.json may hold besides numbers.
TRACKING_ID = "tracking_id"
LENGTHENED_AT = "lengthened_at"
_OUTDATED = "model_is_of_shorter_run"


def checkpoint_folders(folder: Path) -> list[Path]:
    """The published checkpoints, oldest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def sound_index(checkpoint: Path) -> dict[str, Any] | None:
    """What a checkpoint says of itself, or None if it is damaged or missing."""
    try:
        index = files.read_json(checkpoint / CHECKPOINT_INDEX)
    except UserError:
        return None
    files.check_format(checkpoint / CHECKPOINT_INDEX, index.get("format_version", 1), CHECKPOINT_VERSION)
    digests = index.pop("sha256", {})
    checksum = index.pop("checksum", None)
    if checksum != files.digest(index) or not digests:
        return None
    found = {name: start_digest(checkpoint / name) for name in digests if (checkpoint / name).is_file()}
    return index if {name: digest.result() for name, digest in found.items()} == digests else None


def first_total_steps(record: Mapping[str, Any], default: int = 0) -> int:
    """The length that a run began with, however often it has been changed since."""
    return record.get("earlier_total_steps", [record.get("total_steps", default)])[0]


def is_score(name: str) -> bool:
    """Whether an evaluation's entry is a score.

    It also holds counts, details, a verdict, its time and its data's fingerprint.
    """
    others = ("seconds", "sequences", "labels", "total", "data_fingerprint", "step", "_rows", "positive_label")
    return not name.endswith((*others, "is_training_score", "interval", "verdict", *DETAILS))


class RunFolder:
    """The files of a run.

    A URL stands for the copy that has been fetched of it. `tfbert.remote_run` fetches and writes such runs.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = urls.fetched_copy(path) if urls.is_url(path) else Path(path).expanduser()
        self.record = self.path / "run.json"
        self.scores = self.path / "eval.json"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.predictions = self.path / "predictions.json"
        self.starts = self.path / "starts.jsonl"
        self.mistakes = self.path / "mistakes.csv"
        self.trained_rows = self.path / TRAINED_ROWS
        self._results = [self.scores, self.predictions, self.checkpoints, self.model, self.metrics, self.starts]
        self._results += [self.mistakes, self.trained_rows]
        self._held = contextlib.ExitStack()
        self._lease: Lease | None = None

    @classmethod
    def holding(cls, model: Path) -> "RunFolder | None":
        """The run whose model or checkpoint that folder is."""
        model = model.resolve()
        runs = map(RunFolder, model.parents[:2])
        return next(
            (run for run in runs if run.is_run and (model == run.model or model.parent == run.checkpoints)), None
        )

    @property
    def own_paths(self) -> list[Path]:
        """All that a run writes. Other files in its folder are the user's."""
        return [self.record, *self._results, self.tensorboard, self.path / ".lock", self.path / ".lease"]

    @property
    def finished(self) -> bool:
        """Whether the model, which a run writes last, is there, and the run has not been made longer since."""
        return self.model.is_dir() and not self.read_record().get(_OUTDATED)

    @property
    def has_progress(self) -> bool:
        return self.model.is_dir() or bool(checkpoint_folders(self.checkpoints))

    def may_resume(self) -> bool:
        """Whether there may be progress to resume. It can be asked before the folder is claimed."""
        return self.has_progress

    def saved_steps(self) -> tuple[int, ...]:
        """The steps that have a checkpoint. Any rank may ask."""
        return tuple(map(step_of, checkpoint_folders(self.checkpoints)))

    def newest_sound_step(self) -> int:
        """The step after which the run would resume, or 0."""
        return next((step_of(path) for path in checkpoint_folders(self.checkpoints)[::-1] if sound_index(path)), 0)

    @property
    def is_run(self) -> bool:
        """Whether this is a run's folder. A model folder may hold another tool's run.json."""
        return self.record.is_file() and (self.has_progress or not (self.path / "config.json").is_file())

    def read_record(self) -> dict[str, Any]:
        record = files.read_json(self.record)
        if not all(isinstance(record.get(key), dict) for key in ("settings", "identity")):
            raise UserError(f"{self.record} is damaged, or is not the record of a tfbert run. Choose another folder.")
        files.check_format(self.record, record.get("format_version"), FORMAT_VERSION)
        return record

    def newest_model(self, quietly: bool = False) -> Path:
        """The final model, or while there is none, the newest sound checkpoint."""
        self.read_record()
        if self.model.is_dir():
            return self.model
        for checkpoint in reversed(checkpoint_folders(self.checkpoints)):
            if sound_index(checkpoint):
                return checkpoint
            if not quietly:
                log.warning(f"{checkpoint} is damaged.")
        raise UserError(f"The run in {self.path} has no model or {'sound ' * self.has_progress}checkpoint yet.")

    def start_checking(self) -> None:
        """Begins on the checksums of the newest checkpoint, which a run that resumes will ask for."""
        with contextlib.suppress(OSError):  # Restoring will say what is wrong.
            for checkpoint in [] if self.finished else checkpoint_folders(self.checkpoints)[-1:]:
                for path in checkpoint.glob("*.safetensors"):
                    start_digest(path)

    def check_claim(self) -> None:
        """Refuses a path that holds something other than a run. It writes nothing."""
        if self.path.is_file():
            raise UserError(f"--output must be a folder, and {self.path} is a file.")
        if self.record.exists():
            self.read_record()
        elif taken := [path.name for path in self._results if path.exists()]:
            raise UserError(f"{self.path} holds {taken[0]} but no run.json. Choose another --output.")

    def claim(self, wait_seconds: float = 0) -> None:
        """Keeps other jobs out until `release`, or until this process ends, however it ends."""
        self.check_claim()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._held.enter_context(locks.lock(self.path / ".lock", wait_seconds))
        except locks.Taken as error:
            raise self._is_taken() from error
        if not locks.has_flock(self.path.absolute()):
            self._take_lease(RecordsOnDisk(self.path / ".lease"), wait_seconds)

    def _take_lease(self, records: Records, wait_seconds: float, lineage: Lineage | None = None) -> None:
        lease = Lease(records, str(self.path))
        if not lease.acquire(wait_seconds, lineage):
            raise self._is_taken()
        self._lease = lease
        self._held.callback(lease.release)

    def _is_taken(self) -> UserError:
        return UserError(f"Another job is running in {self.path}. Stop it, or choose another --output.")

    @property
    def is_taken_over(self) -> bool:
        return bool(self._lease and self._lease.is_lost)

    def require_claim(self) -> None:
        if self._lease:
            self._lease.require_not_lost()

    def send(self) -> None:
        """For a run in a bucket: begins to upload the folder as it is now. Nothing else may be changing its files."""

    def flush(self) -> None:
        """As `send`, and waits until all has arrived."""

    def release(self) -> None:
        self._held.close()
        self._lease = None

    def begin(self, identity: Mapping[str, Any], details: Mapping[str, Any], trained_rows: bytes = b"") -> bool:
        """Writes run.json, unless the folder holds the progress of a run: then it must be this one.

        Args:
            identity: All that decides the result, under names that the user will recognise.
            details: Anything else worth recording.
            trained_rows: The content of that file, if it has any.

        Returns:
            Whether the run has finished already.
        """
        for path in [self.record, *self._results]:
            files.remove_partials(self.path, path.name)
        if not self.resumes(identity):
            record = {"format_version": FORMAT_VERSION, **details, "identity": identity, "versions": _versions()}
            before = self.read_record() if self.record.exists() else {}
            if TRACKING_ID in before and not differences(before["identity"], identity):
                record[TRACKING_ID] = before[TRACKING_ID]  # It was killed before its first checkpoint.
            files.write_json(self.record, record)
            self.starts.unlink(missing_ok=True)
            self.trained_rows.unlink(missing_ok=True)
            if trained_rows:
                with files.replacing(self.trained_rows) as partial:
                    partial.write_bytes(trained_rows)
        elif not self.finished:
            self.require_same_reading(details.get("lengths"))
        self.flush()
        return self.finished

    def require_same_reading(self, lengths: list[int] | None) -> None:
        """Refuses to resume on files that now read otherwise.

        `lengths` says how many training examples have each length.
        """
        if self.read_record().get("lengths") not in (None, lengths):
            raise UserError(
                f"This tfbert reads the training files otherwise than the one that began {self.path}, whose prepared "
                f"store is gone. Choose another --output (--init-from {self.path} starts from its weights)."
            )

    def lengthen(self, flags: Mapping[str, Any], steps: int) -> None:
        """Records the new values of the `LENGTH_FLAGS`. The run is unfinished from then on, until `note_new_model`."""
        self.flush()  # The checkpoints that the longer run does not have must be gone first.
        record = self.read_record()
        record["identity"] |= flags
        record["settings"] |= {name.removeprefix("--"): value for name, value in flags.items()}
        record["earlier_total_steps"] = [*record.get("earlier_total_steps", ()), record["total_steps"]]
        record |= {"total_steps": steps, LENGTHENED_AT: time.time(), _OUTDATED: True}
        files.write_json(self.record, record)

    def note_starting_scores(self, scores: Mapping[str, Mapping[str, float]]) -> None:
        """Records the starting model's scores, under the fingerprint of their held-out data."""
        files.write_json(self.record, self.read_record() | {"starting_scores": scores})

    def note_tracking_id(self) -> None:
        """Gives the run a name by which a tracker knows it, wherever it is resumed, unless it has one."""
        if TRACKING_ID not in (record := self.read_record()):
            files.write_json(self.record, record | {TRACKING_ID: uuid.uuid4().hex})
            self.flush()

    def note_new_model(self) -> None:
        self.flush()
        if (record := self.read_record()).pop(_OUTDATED, False):
            files.write_json(self.record, record)
            self.flush()

    def note_start(self, step: int, workers: int, settings: Mapping[str, Any]) -> None:
        """Records that training goes on after `step`, and which settings are no longer those of run.json."""
        first = self.read_record()["settings"]
        now = json.loads(json.dumps(settings))
        changed = {name: value for name, value in now.items() if first.get(name, value) != value}
        line = json.dumps({"step": step, "time": time.time(), "workers": workers, "changed": changed})
        before = self.starts.read_text("utf-8", "replace").splitlines() if self.starts.exists() else []
        files.write_pieces(self.starts, (f"{text}\n" for text in [*before, line]))

    def resumes(self, identity: Mapping[str, Any]) -> bool:
        """Whether the folder holds progress. That of a run with another identity, or part of one, is refused.

        The `LENGTH_FLAGS` may differ: only a run's plan tells whether they make it longer.
        """
        before = migrations.begun_identity(self.read_record(), identity) if self.record.exists() else {}
        if not self.has_progress:
            return False
        if changes := differences(before, {name: identity[name] for name in identity if name not in LENGTH_FLAGS}):
            raise UserError(
                f"{self.path} holds a different run: {changes}. Give the same command and files to resume it, "
                f"or choose another --output (--init-from {self.path} starts from its weights)."
            )
        return True


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Names what changed, or is empty. A setting that only one side knows comes from another version, and passes."""
    changed = [name for name in now if name in before and before[name] != now[name]]
    settings = [f"{name} was {_show(before[name])} and is now {_show(now[name])}" for name in changed if name[0] == "-"]
    # The other entries are digests. They often change only because a setting did.
    return "; ".join(settings or [f"the {name} changed" for name in changed])


def _show(value: Any) -> str:
    return "not set" if value is None else str(value)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "tfbert": __version__}
    for name in ("tensorflow", "tensorflow-text", "keras", "numpy", "horovod"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
