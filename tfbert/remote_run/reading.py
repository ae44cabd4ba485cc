"""Fetches what a command needs of a run, which may be running."""

import contextlib
from collections.abc import Callable

from tfbert import urls
from tfbert.console import log
from tfbert.errors import StorageError
from tfbert.remote_run.layout import is_manifest, is_ours, manifest_of, whole_only
from tfbert.run_folder import TRAINED_ROWS, RunFolder, sound_index
from tfbert.storage import Bucket, copies
from tfbert.storage.bucket import Entry

_READ_ATTEMPTS = 3
_OF_A_MODEL, _LOGS = ("run.json", "eval.json", TRAINED_ROWS), ("metrics.jsonl", "starts.jsonl")


def fetch_model(url: str) -> None:
    """What `RunFolder(url).newest_model` needs."""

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
    """Its record, metrics and scores. Of the model there is only the config."""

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
