"""The folder that a server watches. It holds a folder for each version, named by its number."""

import contextlib
import errno
import itertools
import shutil
import time
from pathlib import Path

from tfbert import files
from tfbert.errors import UserError

UNNUMBERED = "version"
_ABANDONED_AFTER = 3600  # Seconds. Exports take no lock, so only age tells a killed one's folder from a live one's.


def base_folder(output: str | Path) -> Path:
    """Makes the folder, and clears it of what killed exports left."""
    if "://" in str(output):
        raise UserError(f"--output must be a local folder, not {output}. Export first, and then copy the version.")
    folder = files.free_of_wildcards(Path(output).expanduser())
    if folder.is_file():
        raise UserError(f"--output must be a folder, and {folder} is a file.")
    if (folder / "saved_model.pb").exists():
        raise UserError(f"{folder} is itself a SavedModel. Give --output the folder that holds the versions.")
    folder.mkdir(parents=True, exist_ok=True)
    for path in files.partials(folder, UNNUMBERED):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(path)
    return folder


def publish(folder: Path) -> Path:
    """Renames a finished folder to the number after the highest beside it."""
    newest = max((int(path.name) for path in folder.parent.iterdir() if path.name.isdecimal()), default=0)
    for number in itertools.count(newest + 1):
        try:
            files.publish(folder, version := folder.with_name(str(number)))
            break
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):  # Those mean that another export took the number.
                raise
    return version
