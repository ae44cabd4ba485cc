"""Copies an export's newest versions from a bucket to a folder, for a server that cannot read the bucket."""

import itertools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfbert import files, urls
from tfbert.config import SyncSettings
from tfbert.console import log
from tfbert.errors import TfbertError, UserError
from tfbert.server.versions import Versions

KEPT = 2  # The one before the newest is still served while that loads.
_MARK = ".synced"  # It holds the version's stamp. Only a folder that has one is ever replaced or deleted.


def sync(url: str, given: Mapping[str, Any]) -> Path:
    """Returns the newest version's folder. With --watch it never returns, and outlasts the bucket's failures."""
    settings = SyncSettings.pick(given)
    if not urls.is_url(url) or urls.is_url(settings.output):
        raise UserError("sync copies from a URL, such as s3://my-bucket/serving/topics, to a folder on a disk.")
    versions = Versions(url)
    folder = Path(settings.output).expanduser()
    while settings.watch:
        try:
            _copy_newest(versions, folder)
        except (TfbertError, OSError) as error:
            log.warning(f"{error} It is tried again.")
        time.sleep(settings.poll_seconds)
    return _copy_newest(versions, folder)


def _copy_newest(versions: Versions, folder: Path) -> Path:
    wanted = {folder / str(listed.number): listed for listed in itertools.islice(versions.newest_first(), KEPT)}
    if not wanted:
        raise UserError(f"{versions.base} has no version of an export.")
    for target, listed in wanted.items():
        if target.exists() and not (target / _MARK).exists():
            raise UserError(f"{target} is not from `tfbert sync`. Give --output a folder of its own.")
        if target.exists() and (target / _MARK).read_text() == listed.stamp:
            continue
        files.remove_abandoned(folder, target.name)
        with files.publishing(target) as partial:
            versions.download(listed, partial)
            files.write_text(partial / _MARK, listed.stamp)
        log.info(f"Copied version {listed.number}.")
    for mark in list(folder.glob(f"[0-9]*/{_MARK}")):
        if mark.parent not in wanted:
            files.discard(mark.parent)
    return next(iter(wanted))
