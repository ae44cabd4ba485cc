"""Keeps the newest sound version of an export live."""

import contextlib
import gc
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from tfbert import resources
from tfbert.console import log
from tfbert.errors import TfbertError, UserError, reading_errors
from tfbert.server.exports import Export
from tfbert.server.model import Version
from tfbert.server.versions import Listed, Versions

_PATIENCE = 10  # Seconds for which the end of the process waits for a version that is being loaded.


class Live:
    """The version that takes new requests. Those that began on another one end there.

    Attributes:
        broken: For each newer version that did not load, the reason.
    """

    def __init__(self, version: Version) -> None:
        self.version = version
        self.broken: dict[int, str] = {}


class Watcher:
    """Loads versions. A broken one is tried again once its files change, as when a slow copy has ended.

    Args:
        versions: Where they appear.
        runtime: The value of --runtime.
        copies: A folder for those of a bucket.
    """

    def __init__(self, versions: Versions, runtime: str, copies: Path) -> None:
        self._versions = versions
        self._runtime = runtime
        self._copies = copies
        self._stamp = ""
        self._reasons: dict[str, str] = {}  # By their versions' stamps.
        version, broken = self._newest(None)
        if not version:
            raise UserError(next(iter(broken.values()), f"{versions.base} has no version any more."))
        for reason in broken.values():
            log.warning(reason)
        self.live = Live(version)
        self.live.broken = broken

    def look(self) -> bool:
        """Makes the newest sound version live, and says whether that is another one."""
        live = self.live
        version, broken = self._newest(live.version)
        for reason in [reason for reason in broken.values() if reason not in live.broken.values()]:
            log.warning(f"{reason} Version {(version or live.version).number} is served.")
        live.broken = broken
        if version:
            live.version = version
            log.info(f"Version {version.number} is live, in {version.runtime}.")
        return bool(version)

    def _newest(self, live: Version | None) -> tuple[Version | None, dict[int, str]]:
        """The version that should take the place of the `live` one, if any, and the broken ones above it."""
        broken: dict[int, str] = {}
        for listed in self._versions.newest_first():
            if listed.stamp == self._stamp:
                break
            if listed.stamp not in self._reasons and (version := self._load(listed, live)):
                self._stamp = listed.stamp
                return version, broken
            broken[listed.number] = self._reasons[listed.stamp]
            if live and listed.number == live.number:  # What is in memory is newer than all that follow.
                break
        return None, broken

    def _load(self, listed: Listed, live: Version | None) -> Version | None:
        with contextlib.ExitStack() as clearing:
            folder = self._versions.folder / listed.name
            if self._versions.bucket:
                folder = Path(tempfile.mkdtemp(dir=self._copies))
                clearing.callback(shutil.rmtree, folder, ignore_errors=True)
                self._versions.download(listed, folder)  # If that fails, the version is not to blame.
            try:
                with reading_errors("its files"):
                    version = Export(folder, listed.number, self._runtime).warm_up(list(live.ready) if live else ())
            except TfbertError as error:
                self._reasons[listed.stamp] = f"Version {listed.number} of {self._versions.base} does not load. {error}"
                return None
            weakref.finalize(version, clearing.pop_all().close)
            return version

    @contextlib.contextmanager
    def watching(self, seconds: float) -> Iterator[None]:
        has_ended = threading.Event()
        thread = threading.Thread(target=self._watch, args=(seconds, has_ended), name="versions", daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join(_PATIENCE)

    def _watch(self, seconds: float, has_ended: threading.Event) -> None:
        told = ""
        retired: list[weakref.ref[Version]] = []
        while not has_ended.wait(seconds):
            if retired:  # A graph has cycles, so its weights would stay until Python happened to collect them.
                retired = [version for version in retired if version()]
                gc.collect()
                resources.settle_allocator()
            before = weakref.ref(self.live.version)
            try:
                if self.look():
                    retired.append(before)
                told = ""
            except (TfbertError, OSError, MemoryError) as error:
                if repr(error) != told:
                    log.warning(f"Cannot look for a new version, and will try again: {error}")
                told = repr(error)
