"""Keeps a tracker up to date from a thread, for as long as a run lasts."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from tfbert.config import RunSettings
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import HostsChanged, Stopped
from tfbert.run_folder import RunFolder
from tfbert.storage.bucket import seconds_from
from tfbert.tracking import mlflow_run
from tfbert.tracking.mlflow_run import MlflowRun, Status

_PAUSE_SECONDS = 5.0
_SHORT_PAUSE_SECONDS = 1.0  # Once the run has ended.
_HURRIED_SECONDS = 5.0  # The longest wait of a run that is stopped or has failed, whose grace period is running.


def check_tracker(settings: RunSettings) -> None:
    """Refuses a tracker that cannot work, without asking the network."""
    if settings.tracker:
        mlflow_run.check()
        _patience()


def _patience() -> float:
    return seconds_from("TFBERT_TRACKER_SECONDS", 30)


@contextlib.contextmanager
def tracking(settings: RunSettings, ranks: Communicator, folder: RunFolder) -> Iterator[None]:
    """Goes around all that follows the writing of run.json, on every rank. Rank 0's setting counts."""
    ranks.on_rank_zero(lambda: folder.note_tracking_id() if settings.tracker else None, patient=True)
    if ranks.rank or not settings.tracker:
        yield
        return
    with mlflow_run.client_library(), contextlib.closing(_Follower(folder)) as follower:
        try:
            yield
        except HostsChanged:  # The run goes on, with whichever rank is first then.
            raise
        except BaseException as error:
            status = Status.KILLED if isinstance(error, Stopped | KeyboardInterrupt) else Status.FAILED
            follower.end(status, min(_patience(), _HURRIED_SECONDS))
            raise
        follower.end(Status.FINISHED, _patience())


class _Follower:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._status = Status.FINISHED if folder.finished else Status.RUNNING
        self._old_log = _version(folder.metrics)
        self._step: int | None = None  # The last that the tracker is known to have.
        self._fault: str | None = None
        self._has_ended = False
        self._is_closed = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="tracker", daemon=True)
        self._thread.start()

    def end(self, status: Status, seconds: float) -> None:
        """Waits so long for the rest to arrive, and says what has not."""
        self._status = status
        self._has_ended = True
        self._woken.set()
        self._thread.join(seconds)
        if self._thread.is_alive():
            curves = "the curves" if self._step is None else f"the curves after step {self._step:,}"
            scores = ", the scores" if status == Status.FINISHED else ""
            cause = self._fault or f"it needs more than {seconds:g} s (TFBERT_TRACKER_SECONDS)"
            log.warning(
                f"MLflow may lack {curves}{scores} and the run's status: {cause}. The same command sends what it lacks."
            )

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()

    def _follow(self) -> None:
        tracked = None
        while not (self._is_closed or self._folder.is_taken_over):
            is_last = self._has_ended
            try:
                tracked = tracked or MlflowRun(self._folder)
                has_all = self._send_some(tracked)
            except Exception as error:  # Whatever it is, it must not reach the run.
                tracked = None  # What has arrived is asked again, as an answer may have been lost.
                self._note_fault(mlflow_run.cause(error))
                self._pause()
                continue
            self._note_fault(None)
            if has_all and is_last:
                return
            if has_all and not self._has_ended:
                self._pause()

    def _send_some(self, tracked: MlflowRun) -> bool:
        """Makes a few requests, and tells whether the tracker now has all. Only then is a run called finished."""
        status = self._status
        self._step = tracked.step
        if status != Status.FINISHED:
            tracked.set_status(status)
        # Until training goes on, the log may hold steps from after the checkpoint, which it is about to drop.
        may_read = status != Status.RUNNING or _version(self._folder.metrics) != self._old_log
        if may_read and tracked.send_curves():
            return False
        if status == Status.FINISHED:
            tracked.send_scores()
            tracked.set_status(status)
        return True

    def _pause(self) -> None:
        if self._has_ended:
            time.sleep(_SHORT_PAUSE_SECONDS)
        else:
            self._woken.wait(_PAUSE_SECONDS)

    def _note_fault(self, fault: str | None) -> None:
        if not (self._has_ended or self._is_closed):
            if fault and not self._fault:
                log.warning(f"MLflow fails: {fault}. Training goes on, and what it misses is sent later.")
            if self._fault and not fault:
                log.info("MLflow answers again.")
        self._fault = fault


def _version(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    return None
