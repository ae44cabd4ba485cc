"""The run of a job: claimed by a lease, fetched, and mirrored as it goes on."""

import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path

from tfbert import files, urls
from tfbert.console import log
from tfbert.errors import StorageError, TfbertError, UserError
from tfbert.remote_run.layout import LOOSE, is_manifest, is_ours, manifest_of, whole_only
from tfbert.run_folder import CHECKPOINT_INDEX, RunFolder, checkpoint_folders, step_of
from tfbert.storage import Bucket, copies
from tfbert.storage.bucket import Entry
from tfbert.storage.lease import Lineage
from tfbert.storage.mirror import Mirror, Whole
from tfbert.storage.uploads import names_in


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

    def saved_steps(self) -> tuple[int, ...]:
        manifests = filter(is_manifest, Bucket(self._url).listing(self.checkpoints.name))
        return tuple(step_of(Path(name).parent) for name in manifests)

    def check_claim(self) -> None:
        if Bucket(self._url).entry():
            raise UserError(f"--output must be a folder, and {self._url} is a file.")
        if not self.may_resume() and (taken := [name for name in Bucket(self._url).listing() if is_ours(name)]):
            raise UserError(f"{self._url} holds {taken[0]} but no run.json. Choose another --output.")

    def start_checking(self) -> None:
        """The checkpoints are not here yet."""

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
        manifest, names = manifest_of(name), [f"{name}/{inner}" for inner in names_in(folder)]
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
        """What a failed run has written goes too, but the error that is on its way matters more."""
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
