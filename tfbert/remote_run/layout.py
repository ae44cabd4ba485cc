"""Which of a bucket's objects are a run's, and which of its folders are whole."""

import re
from collections.abc import Mapping

from tfbert.run_folder import CHECKPOINT_INDEX, TRAINED_ROWS
from tfbert.storage.bucket import Entry

LOOSE = ("run.json", "eval.json", "predictions.json", "mistakes.csv", "metrics.jsonl", "starts.jsonl", TRAINED_ROWS)
_WHOLE = re.compile(r"(checkpoints/step-\d+|model)/.+")


def is_ours(name: str) -> bool:
    return name in LOOSE or name.startswith("tensorboard/") or bool(_WHOLE.fullmatch(name))


def manifest_of(folder: str) -> str:
    return f"{folder}/{'config.json' if folder == 'model' else CHECKPOINT_INDEX}"


def is_manifest(name: str) -> bool:
    return bool((found := _WHOLE.fullmatch(name)) and name == manifest_of(found[1]))


def whole_only(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Without the folders that lack their manifests."""
    return {
        name: entry
        for name, entry in entries.items()
        if not (found := _WHOLE.fullmatch(name)) or manifest_of(found[1]) in entries
    }
