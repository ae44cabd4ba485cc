"""What lets a task read its files once: their digests, and a survey that is remembered."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tfbert import files
from tfbert.console import recording
from tfbert.data.store import preparing_code
from tfbert.errors import UserError
from tfbert.readers.reading import Reading


class Source:
    """Files as they were when it was made."""

    def __init__(self, paths: Sequence[Path], cache: str | None) -> None:
        self.paths, self.cache = list(paths), files.cache_folder(cache)
        self._digests = [files.remembered_digest(path, self.cache) for path in paths]

    def unchanged_paths(self) -> list[Path]:
        for path, digest in zip(self.paths, self._digests, strict=True):
            if files.remembered_digest(path, self.cache) != digest:
                raise UserError(f"{path} has changed since the command started. Run the command again.")
        return self.paths

    def remembered(self, recipe: Any, survey: Callable[[], dict[str, Any]], reading: Reading) -> dict[str, Any]:
        """What `survey` finds in the files. A later call with the same recipe repeats that, and its messages."""
        key = files.digest([preparing_code(), recipe, [*map(str, self.paths)], self._digests])
        path = self.cache / "surveys" / f"{key[:24]}.json"
        with contextlib.suppress(UserError, OSError):  # A missing or damaged one is made again.
            stored = files.read_json(path)
            if stored.pop("checksum", None) == files.digest(stored):
                for level, message in stored["messages"]:
                    reading.tell(message, message, level)
                return stored["found"]
        with recording() as messages:
            found = survey()
        self.unchanged_paths()
        with contextlib.suppress(OSError):  # A cache of finished stores may be read-only.
            stored = {"found": found, "messages": messages}
            files.write_json(path, stored | {"checksum": files.digest(stored)})
        return found
