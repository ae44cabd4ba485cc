"""Models from Hugging Face, by NAME or NAME@REVISION."""

import re
from pathlib import Path

from tfbert.errors import UserError

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def require_name(name: str) -> None:
    """Refuses a model that is not on the disk, unless it could be the name of one on the Hub."""
    if not is_name(name):
        raise UserError(f"There is no model folder {name}.")


def is_cached(name: str) -> bool:
    """Whether the model's config has been downloaded before. It asks nothing of the network."""
    import huggingface_hub

    repository, _, revision = name.partition("@")
    try:
        found = huggingface_hub.try_to_load_from_cache(repository, "config.json", revision=revision or None)
    except (OSError, ValueError):  # `download` will word it.
        return False
    return isinstance(found, str)


def download(name: str, wanted: list[str], commit: str | None = None) -> Path:
    """A folder, named after its commit, with those of the wanted files that exist. `commit` overrules a revision."""
    import huggingface_hub

    repository, _, revision = name.partition("@")
    try:
        return Path(
            huggingface_hub.snapshot_download(repository, revision=commit or revision or None, allow_patterns=wanted)
        )
    except Exception as error:  # The hub's client raises its own errors, OSErrors and those of its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is not a folder here, and Hugging Face did not give it: {reason}") from error
