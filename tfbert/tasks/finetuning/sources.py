"""What lets a task read its files once: their digests, a spool of their items, and a survey that is remembered."""

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tfbert import files
from tfbert.console import log, recording
from tfbert.errors import UserError
from tfbert.version import __version__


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

    def remembered(self, recipe: Any, survey: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """What `survey` finds in the files. A later call with the same recipe repeats that, and its messages."""
        key = files.digest([__version__, recipe, [*map(str, self.paths)], self._digests])
        path = self.cache / "surveys" / f"{key[:24]}.json"
        with contextlib.suppress(UserError, OSError):  # A missing or damaged one is made again.
            stored = files.read_json(path)
            for level, message in stored["messages"]:
                log.log(level, message)
            return stored["found"]
        with recording() as messages:
            found = survey()
        self.unchanged_paths()
        with contextlib.suppress(OSError):  # A cache of finished stores may be read-only.
            files.write_json(path, {"found": found, "messages": messages})
        return found


class Spool:
    """Keeps items in a temporary file that has no name, for one more pass."""

    def __init__(self) -> None:
        self._file, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115

    def keep(self, item: Any) -> Any:
        pickle.dump(item, self._file)
        self._count += 1
        return item

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def __del__(self) -> None:
        self._file.close()
