"""A run folder in a bucket. It has the layout of one on a disk, and rank 0 works on a local copy of it."""

import contextlib
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from tfbert import files, urls
from tfbert.console import log
from tfbert.errors import StorageError, UserError
from tfbert.run_folder import CHECKPOINT_INDEX, RunFolder, checkpoint_folders, sound_index
from tfbert.storage import Bucket, copies
from tfbert.storage.bucket import Entry
from tfbert.storage.lease import Lineage
from tfbert.storage.mirror import Mirror, Whole
from tfbert.storage.sending import names_in

_LOOSE = ("run.json", "eval.json", "predictions.json", "mistakes.csv", "metrics.jsonl", "starts.jsonl")
_WHOLE = re.compile(r"(checkpoints/step-\d+|model)/.+")
_READ_ATTEMPTS = 3


def run_to_write(output: str) -> RunFolder:
    return RemoteRun(output) if urls.is_url(output) else RunFolder(output)


class RemoteRun(RunFolder):
    def __init__(self, url: str) -> None:
        super().__init__(urls.working_copy(url))
        self._url = urls.join(url)
        self._mirror: Mirror | None = None
        self._lineage = Lineage(self.path / ".lineage")

    def may_resume(self) -> bool:
        return Bucket(self._url).entry(self.record.name) is not None

    def check_claim(self) -> None:
        if Bucket(self._url).entry():
            raise UserError(f"--output must be a folder, and {self._url} is a file.")
        if not self.may_resume() and (taken := [name for name in Bucket(self._url).listing() if _is_ours(name)]):
            raise UserError(f"{self._url} holds {taken[0]} but no run.json. Choose another --output.")

    def start_checking(self) -> None:
        """The checkpoints are not here yet."""

    def claim(self, wait_seconds: float = 0) -> None:
        super().claim(wait_seconds)  # So no process that has used this copy is alive.
        self._take_lease(Bucket(urls.join(self._url, ".lease")), wait_seconds, self._lineage)
        assert self._lease
        bucket = Bucket(self._url, self._lease.require, self._lease.is_valid)
        there = {name: entry for name, entry in bucket.listing().items() if _is_ours(name)}
        if not (self._lineage.is_unbroken and self.record.name in there):
            self._lineage.end()
            self._fetch(bucket, _whole_only(there))
        super().check_claim()
        self._lineage.begin(self._lease.holder)
        self._mirror = Mirror(bucket, self.path, there, _is_manifest)

    def _fetch(self, bucket: Bucket, entries: Mapping[str, Entry]) -> None:
        if any(map(_is_manifest, entries)):
            log.info(f"Fetching the run from {self._url}")
        try:
            copies.fetch_folder(bucket, entries, self.path, _is_ours)
        except FileNotFoundError:
            raise StorageError(f"{self._url} changed while it was being fetched. Run the command again.") from None
        files.remove_partials(self.checkpoints, "step-*")
        for folder in (
            *checkpoint_folders(self.checkpoints),
            self.checkpoints,
            self.model,
        ):  # Kills leave hidden files.
            if folder.is_dir() and not any(name.startswith(f"{folder.relative_to(self.path)}/") for name in entries):
                shutil.rmtree(folder)

    def send(self) -> None:
        assert self._mirror
        loose = [name for name in _LOOSE if (self.path / name).is_file()]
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
        manifest, names = _manifest_of(name), [f"{name}/{inner}" for inner in names_in(folder)]
        return (
            Whole(manifest, [other for other in names if other != manifest], is_needed) if manifest in names else None
        )

    def flush(self) -> None:
        assert self._mirror
        self.send()
        try:
            self._mirror.wait()
        except StorageError as error:
            remedy = (
                "The same command goes on from this host's copy, or elsewhere from the last checkpoint that arrived."
            )
            raise StorageError(f"{error} {remedy}") from None

    def release(self) -> None:
        mirror, self._mirror = self._mirror, None
        try:
            if mirror and not mirror.is_failing:
                with contextlib.suppress(StorageError, UserError):  # An error that is on its way matters more.
                    mirror.wait()
            if mirror and not mirror.is_behind and mirror.has_sent:
                self._lineage.end()
        finally:
            if mirror:
                mirror.close()
            super().release()


def _is_ours(name: str) -> bool:
    return name in _LOOSE or name.startswith("tensorboard/") or bool(_WHOLE.fullmatch(name))


def _manifest_of(folder: str) -> str:
    return f"{folder}/{'config.json' if folder == 'model' else CHECKPOINT_INDEX}"


def _is_manifest(name: str) -> bool:
    return bool((found := _WHOLE.fullmatch(name)) and name == _manifest_of(found[1]))


def _whole_only(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Without the folders that lack their manifests."""
    return {
        name: entry
        for name, entry in entries.items()
        if not (found := _WHOLE.fullmatch(name)) or _manifest_of(found[1]) in entries
    }


def fetch_model(url: str) -> None:
    """What `RunFolder(url).newest_model` needs."""

    def fetch(bucket: Bucket, entries: dict[str, Entry]) -> None:
        manifests = sorted(filter(_is_manifest, entries), reverse=True)  # The model, and then the newest checkpoint.
        for folder in [manifest.rpartition("/")[0] for manifest in manifests] or ["model"]:
            wanted = {name: entries[name] for name in entries if name.startswith((f"{folder}/", *_LOOSE[:2]))}
            copies.fetch_folder(bucket, wanted, path, lambda name: _is_ours(name) and name not in _LOOSE[2:])
            if folder == "model" or sound_index(path / folder):
                return
            log.warning(f"{path / folder} is damaged.")

    path = urls.fetched_copy(url)
    _while_it_changes(url, fetch)


def fetch_history(url: str) -> RunFolder:
    """Its record, metrics and scores. Of the model there is only the config."""

    def fetch(bucket: Bucket, entries: dict[str, Entry]) -> None:
        names = ("run.json", "eval.json", "metrics.jsonl", "starts.jsonl", "model/config.json")
        copies.prune(path, lambda name: _is_ours(name) and name not in entries)
        copies.fetch_folder(bucket, {name: entries[name] for name in names if name in entries}, path, lambda _: False)

    path = urls.fetched_copy(url)
    _while_it_changes(url, fetch)
    return RunFolder(url)


def _while_it_changes(url: str, fetch: Callable[[Bucket, dict[str, Entry]], None]) -> None:
    """A job that is running replaces files and deletes checkpoints."""
    bucket = Bucket(url)
    for _ in range(_READ_ATTEMPTS):
        with contextlib.suppress(FileNotFoundError):
            return fetch(
                bucket, _whole_only({name: entry for name, entry in bucket.listing().items() if _is_ours(name)})
            )
    raise StorageError(f"{url} keeps changing faster than it can be fetched.")
