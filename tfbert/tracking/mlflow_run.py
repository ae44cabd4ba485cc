"""A run folder's run in MLflow. The server itself keeps how far it has been told, so any host can go on from there."""

import contextlib
import enum
import importlib.util
import json
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tfbert import files, urls
from tfbert.console import log
from tfbert.errors import UserError
from tfbert.run_folder import LENGTHENED_AT, TRACKING_ID, RunFolder, is_score
from tfbert.storage.bucket import cause_of

_URI = "MLFLOW_TRACKING_URI"
_SERVER = re.compile(r"https?://([^/?#\s]*@)?([\w.-]+|\[[\w:.]+\])(:\d+)?(/[^?#@\s]*)?")
_OTHER_KIND = re.compile(r"(?!https?:)[a-z][\w+.-]*://.+|databricks|arn:.+")  # A database's, or a plug-in's.
_CLIENT_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # Its own would sleep for minutes, and might create the run twice.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
_ID_TAG = "tfbert.id"
_SENT_TAG = "tfbert.sent"
_POINTS = 500  # A batch ends with the line that reaches so many. One request holds 1,000.
_LONGEST_NAME = 250
_LONGEST_TEXT = 5000


class Status(enum.StrEnum):
    RUNNING = "RUNNING"
    FINISHED = "FINISHED"
    FAILED = "FAILED"
    KILLED = "KILLED"


class _Sent(NamedTuple):
    """The last line of metrics.jsonl that has been sent."""

    step: int = 0
    time: float = 0.0


def check() -> None:
    if not importlib.util.find_spec("mlflow"):
        raise UserError("--tracker mlflow needs MLflow's client: pip install mlflow-skinny")
    uri = os.environ.get(_URI, "")
    if not (_SERVER.fullmatch(uri) or _OTHER_KIND.fullmatch(uri)):
        raise UserError(
            f"--tracker mlflow needs a server's address in {_URI}, such as http://localhost:5000."
            + (" It may hold no query. Put a password in MLFLOW_TRACKING_PASSWORD." if uri else "")
        )


@contextlib.contextmanager
def client_library() -> Iterator[None]:
    """Loads MLflow, with our settings for the length of the block. Those that the user has made stay."""
    added = {name: value for name, value in _CLIENT_SETTINGS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        importlib.import_module("mlflow")
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def cause(error: Exception) -> str:
    """A failure in one line, without credentials. The client's own words quote the whole URI."""
    while inner := error.__cause__ or error.__context__:
        error = inner  # type: ignore[assignment]
    return cause_of(error, os.environ[_URI].rstrip("/"))


class MlflowRun:
    """Finds the run by the id in run.json, or creates it, and gives it the settings. Every method asks the server."""

    def __init__(self, folder: RunFolder) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient(os.environ[_URI])
        self._folder = folder
        self._record = folder.read_record()
        found = self._find_or_create()
        self._id = found.info.run_id
        self._status = found.info.status
        self._latest = found.data.metrics
        self._sent = _Sent(**json.loads(found.data.tags.get(_SENT_TAG, "{}")))
        self._offset = 0  # In metrics.jsonl.
        self._send_settings(found.data.params)

    @property
    def step(self) -> int:
        return self._sent.step

    def _find_or_create(self) -> Any:
        experiment = self._experiment()
        own = self._record[TRACKING_ID]
        search = f"tags.`{_ID_TAG}` = '{re.sub('[^0-9a-f]', '', own)}'"
        if found := self._client.search_runs([experiment], search, max_results=1, order_by=["start_time ASC"]):
            return found[0]
        path = self._folder.path.absolute()
        tags = {_ID_TAG: own, "tfbert.task": self._record["task"], "tfbert.output": _text(str(path))}
        created = self._client.create_run(experiment, tags=tags, run_name=path.name)
        log.info(f"In MLflow, this is run {created.info.run_id} of experiment {experiment}.")
        return created

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def _send_settings(self, known: Mapping[str, str]) -> None:
        """A parameter cannot be changed, so the new length of a run that was made longer goes into a tag."""
        from mlflow.entities import Param, RunTag

        settings = {_name(name): _text(value) for name, value in self._record["settings"].items()}
        for number, phase in enumerate(self._record.get("phases", ()), 1):
            settings |= {_name("phases", number, name): _text(value) for name, value in phase.items()}
        new = [Param(name, value) for name, value in settings.items() if name not in known]
        changed = {name: value for name, value in settings.items() if known.get(name, value) != value}
        tags = [RunTag("tfbert.changed", _text(changed))]
        self._client.log_batch(self._id, params=new, tags=tags, synchronous=True)

    def send_curves(self) -> bool:
        """Sends the next lines of metrics.jsonl, and tells whether there were any."""
        from mlflow.entities import Metric, RunTag

        points = []
        for line in self._next_lines():
            step = line.pop("step")
            written = line.pop("time", 0.0)
            # Steps that are taken again after a kill come out the same. Those of a longer schedule do not.
            is_first_of_longer_run = self._sent.time < self._record.get(LENGTHENED_AT, 0) <= written
            if step > self._sent.step or is_first_of_longer_run:
                points += [Metric(name, value, int(1000 * written), step) for name, value in _numbers(line)]
                self._sent = _Sent(step, written)
            if len(points) >= _POINTS:
                break
        if points:
            tags = [RunTag(_SENT_TAG, json.dumps(self._sent._asdict()))]
            self._client.log_batch(self._id, points, tags=tags, synchronous=True)
        return bool(points)

    def _next_lines(self) -> Iterator[dict[str, Any]]:
        """Those that are whole. One that a power cut has spoilt is passed over."""
        with contextlib.suppress(FileNotFoundError), self._folder.metrics.open("rb") as file:
            file.seek(self._offset)
            while (text := file.readline()).endswith(b"\n"):
                self._offset += len(text)
                with contextlib.suppress(ValueError):
                    line = json.loads(text)
                    if isinstance(line, dict) and "step" in line:
                        yield line

    def send_scores(self) -> None:
        """Sends the scores of eval.json and its verdict, but none of its details, which quote the user's texts."""
        from mlflow.entities import Metric, RunTag

        if not self._folder.scores.exists():
            return
        found = files.read_json(self._folder.scores)
        scores = {f"final_{name}": value for name, value in found.items() if is_score(name) or name == "step"}
        new = {name: value for name, value in _numbers(scores) if str(self._latest.get(name)) != str(value)}
        points = [Metric(name, value, int(1000 * time.time()), self.step) for name, value in new.items()]
        tags = [RunTag("tfbert.verdict", _text(found.get("verdict", "")))]
        self._client.log_batch(self._id, points, tags=tags, synchronous=True)
        self._latest |= new

    def set_status(self, status: Status) -> None:
        if status == self._status:
            return
        if status == Status.RUNNING:
            self._client.update_run(self._id, status.value)
        else:
            self._client.set_terminated(self._id, status.value)
        self._status = status


def _numbers(value: Any, *path: object) -> Iterator[tuple[str, float]]:
    """Each number with its name, such as `source_tokens/1`. Null stands for one that was not finite."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value, 1):
            yield from _numbers(inner, *path, key)
    elif value is None or isinstance(value, int | float):
        yield _name(*path), math.nan if value is None else float(value)


def _name(*path: object) -> str:
    """A name that MLflow accepts. It would refuse a whole batch for one that it does not."""
    return "/".join(re.sub(r"[^\w. -]|^\.|^$", "_", str(part)) for part in path)[:_LONGEST_NAME].rstrip("/")


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return urls.without_secrets(urls.as_urls(text))[:_LONGEST_TEXT].encode(errors="replace").decode()
