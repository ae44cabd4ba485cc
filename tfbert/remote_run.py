"""A run folder in a bucket. It has the layout of one on a disk, and is read and written through a local copy."""

import contextlib
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from tfbert import files, urls
from tfbert.console import log
from tfbert.errors import StorageError, TfbertError, UserError
from tfbert.run_folder import CHECKPOINT_INDEX, TRAINED_ROWS, RunFolder, checkpoint_folders, sound_index, step_of
from tfbert.storage import Bucket, copies
from tfbert.storage.bucket import Entry
from tfbert.storage.lease import Lineage
from tfbert.storage.mirror import Mirror, Whole
from tfbert.storage.uploads import names_in

LOOSE = ("run.json", "eval.json", "predictions.json", "mistakes.csv", "metrics.jsonl", "starts.jsonl", TRAINED_ROWS)
_WHOLE = re.compile(r"(checkpoints/step-\d+|model)/.+")
_READ_ATTEMPTS = 3
_OF_A_MODEL = ("run.json", "eval.json", TRAINED_ROWS)
_LOGS = ("metrics.jsonl", "starts.jsonl")


def is_ours(name: str) -> bool:
    return name in LOOSE or name.startswith("tensorboard/") or bool(_WHOLE.fullmatch(name))


def manifest_of(folder: str) -> str:
    return f"{folder}/{'config.json' if folder == 'model' else CHECKPOINT_INDEX}"


def is_manifest(name: str) -> bool:
    found = _WHOLE.fullmatch(name)
    return bool(found and name == manifest_of(found[1]))


def whole_only(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The entries without those of folders whose manifest, which is written last, has not arrived."""

    def is_whole(name: str) -> bool:
        found = _WHOLE.fullmatch(name)
        return not found or manifest_of(found[1]) in entries

    return {name: entry for name, entry in entries.items() if is_whole(name)}


def fetch_model(url: str) -> None:
    """Fetches what `RunFolder(url).newest_model` needs of a run, which may be running."""

    def fetch(bucket: Bucket, entries: dict[str, Entry]) -> None:
        manifests = sorted(filter(is_manifest, entries), reverse=True)  # The model, and then the newest checkpoint.
        for folder in [manifest.rpartition("/")[0] for manifest in manifests] or ["model"]:
            wanted = {name: entries[name] for name in entries if name in _OF_A_MODEL or name.startswith(f"{folder}/")}
            copies.fetch_folder(bucket, wanted, path, lambda name: is_ours(name) and name not in _LOGS)
            if folder == "model" or sound_index(path / folder):
                return
            log.warning(f"{path / folder} is damaged.")

    path = urls.fetched_copy(url)
    _while_it_changes(url, fetch)


def fetch_history(url: str) -> RunFolder:
    """Fetches a run's record, metrics and scores. Of the model there is only the config."""

    def fetch(bucket: Bucket, entries: dict[str, Entry]) -> None:
        names = ("run.json", "eval.json", *_LOGS, manifest_of("model"))
        copies.prune(path, lambda name: is_ours(name) and name not in entries)
        copies.fetch_folder(bucket, {name: entries[name] for name in names if name in entries}, path, lambda _: False)

    path = urls.fetched_copy(url)
    _while_it_changes(url, fetch)
    return RunFolder(url)


def _while_it_changes(url: str, fetch: Callable[[Bucket, dict[str, Entry]], None]) -> None:
    """A job that is running replaces files and deletes checkpoints."""
    bucket = Bucket(url)
    for _ in range(_READ_ATTEMPTS):
        with contextlib.suppress(FileNotFoundError):
            return fetch(bucket, whole_only({name: entry for name, entry in bucket.listing().items() if is_ours(name)}))
    raise StorageError(f"{url} keeps changing faster than it can be fetched.")


def run_to_write(output: str) -> RunFolder:
    return RemoteRun(output) if urls.is_url(output) else RunFolder(output)


class RemoteRun(RunFolder):
    """The run of a job: claimed by a lease, fetched, and mirrored as it goes on."""

    def __init__(self, url: str) -> None:
        super().__init__(urls.working_copy(url))
        self._url = urls.join(url)
        self._mirror: Mirror | None = None
        self._lineage = Lineage(self.path / ".lineage")

    def may_resume(self) -> bool:
        return Bucket(self._url).entry(self.record.name) is not None

    def saved_steps(self) -> tuple[int, ...]:
        manifests = filter(is_manifest, Bucket(self._url).listing(self.checkpoints.name))
        return tuple(step_of(Path(name).parent) for name in manifests)

    def check_claim(self) -> None:
        if Bucket(self._url).entry():
            raise UserError(f"--output must be a folder, and {self._url} is a file.")
        if not self.may_resume() and (taken := [name for name in Bucket(self._url).listing() if is_ours(name)]):
            raise UserError(f"{self._url} holds {taken[0]} but no run.json. Choose another --output.")

    def start_checking(self) -> None:
        """Does nothing, as the checkpoints have not been fetched yet."""

    def claim(self, wait_seconds: float = 0) -> None:
        super().claim(wait_seconds)  # So no process that has used this copy is alive.
        self._take_lease(Bucket(urls.join(self._url, ".lease"), urgent=True), wait_seconds, self._lineage)
        assert self._lease
        bucket = Bucket(self._url, self._lease.require)
        there = {name: entry for name, entry in bucket.listing().items() if is_ours(name)}
        if not (self._lineage.is_unbroken and self.record.name in there):
            self._lineage.end()
            self._fetch(bucket, whole_only(there))
        super().check_claim()
        self._lineage.begin(self._lease.holder)
        self._mirror = Mirror(bucket, self.path, there, is_manifest)

    def _fetch(self, bucket: Bucket, entries: Mapping[str, Entry]) -> None:
        if any(map(is_manifest, entries)):
            log.info(f"Fetching the run from {self._url}")
        try:
            copies.fetch_folder(bucket, entries, self.path, is_ours)
        except FileNotFoundError:
            raise StorageError(f"{self._url} changed while it was being fetched. Run the command again.") from None
        files.remove_partials(self.checkpoints, "step-*")
        folders = [*checkpoint_folders(self.checkpoints), self.checkpoints, self.model]
        for folder in folders:  # A kill leaves hidden files in them.
            if folder.is_dir() and not any(name.startswith(f"{folder.relative_to(self.path)}/") for name in entries):
                shutil.rmtree(folder)

    def send(self) -> None:
        assert self._mirror
        loose = [name for name in LOOSE if (self.path / name).is_file()]
        loose += [f"tensorboard/{name}" for name in names_in(self.tensorboard)]
        checkpoints = checkpoint_folders(self.checkpoints)
        newest_first = [found for path in reversed(checkpoints) for found in (*self._best_of(path), path)]
        needed = [*self._best_of(checkpoints[-1]), checkpoints[-1], self.model] if checkpoints else [self.model]
        wholes = (self._whole(folder, folder in needed) for folder in dict.fromkeys([*needed, *newest_first]))
        self._mirror.offer(loose, [whole for whole in wholes if whole])

    def _best_of(self, checkpoint: Path) -> list[Path]:
        """The checkpoint of its best model, with which a run that resumes from it may want to end."""
        with contextlib.suppress(UserError):
            step = files.read_json(checkpoint / CHECKPOINT_INDEX).get("standing", {}).get("best_step", 0)
            return [self.checkpoints / f"step-{step:08d}"]
        return []

    def _whole(self, folder: Path, is_needed: bool) -> Whole | None:
        name = folder.relative_to(self.path).as_posix()
        manifest = manifest_of(name)
        names = [f"{name}/{inner}" for inner in names_in(folder)]
        others = [other for other in names if other != manifest]
        return Whole(manifest, others, is_needed) if manifest in names else None

    def flush(self) -> None:
        assert self._mirror
        self.send()
        try:
            self._mirror.wait()
        except StorageError as error:
            remedy = "The same command goes on from this host's copy, or else from the last checkpoint that arrived."
            raise StorageError(f"{error} {remedy}") from None

    def release(self) -> None:
        """Uploads what is left and gives up the lease. After a failure, that error matters more than an upload's."""
        try:
            if self._mirror and self._mirror.has_sent and not (self._mirror.is_failing or self.is_taken_over):
                with contextlib.suppress(TfbertError, OSError):
                    self.flush()
                    self._lineage.end()
        finally:
            if self._mirror:
                self._mirror.close()
            self._mirror = None
            super().release()
