"""What a run folder tells of its run. It takes no lock and writes nothing, so the run may still be going."""

import array
import collections
import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from tfbert import files
from tfbert.config.phases import PHASE_SETTINGS
from tfbert.errors import UserError
from tfbert.run_folder import RunFolder

BY_LAYER = "trust_ratio_by_layer/"


class Series(NamedTuple):
    """One field of metrics.jsonl over the steps."""

    steps: np.ndarray
    values: np.ndarray  # NaN where the log has null.


@dataclasses.dataclass(frozen=True)
class RunHistory:
    """A run's record, logs and scores, as far as it has come."""

    name: str
    record: dict[str, Any]  # run.json
    series: dict[str, Series]  # By the fields of metrics.jsonl. Those of a nested field are named `field/key`.
    restarts: list[dict[str, Any]]  # starts.jsonl, but for its first line.
    scores: dict[str, Any]  # eval.json, or else the latest evaluation.
    finished: bool

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        name = str(folder.path)
        if not folder.record.is_file():
            inside = sorted(path.parent for path in folder.path.glob("*/run.json"))
            hint = f" Did you mean {inside[0]}?" if inside else " A run writes it once its data is prepared."
            raise UserError(f"{name} is not a run folder: it has no run.json.{hint}")
        record = folder.read_record()
        finished = folder.finished  # Asked before the logs are read, which are then at least as new.
        if missing := [key for key in ("task", "settings", "workers", "total_steps", "buckets") if key not in record]:
            raise UserError(f"{folder.record} is damaged: it lacks {missing[0]!r}.")
        series = _read_series(folder.metrics)
        scores: dict[str, Any] = {
            name.removeprefix("eval_"): float(found.values[-1])
            for name, found in series.items()
            if name.startswith("eval_") and name != "eval_seconds"
        }
        if folder.scores.is_file():
            scores = files.read_json(folder.scores)
        elif scores:
            scores["step"] = int(series["eval_seconds"].steps[-1]) if "eval_seconds" in series else None
        restarts = [start for number, start in enumerate(_read_lines(folder.starts)) if number or start["step"]]
        return cls(name, record, series, restarts, scores, finished)

    @property
    def step(self) -> int:
        return max((int(found.steps[-1]) for found in self.series.values()), default=0)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings since the latest start."""
        latest = self.restarts[-1] if self.restarts else {}
        return (
            self.record["settings"]
            | latest.get("changed", {})
            | self._settings_by_phase()
            | {"workers": latest.get("workers", self.record["workers"])}
        )

    @property
    def phase_ends(self) -> list[int]:
        """The last step of each phase that another follows."""
        return [phase["first_step"] - 1 for phase in self.record.get("phases", [])[1:]]

    def _settings_by_phase(self) -> dict[str, str]:
        """The steps of the phases, and the settings in which they differ."""
        if not self.phase_ends:
            return {}
        values = {name: [phase.get(name) for phase in self.record["phases"]] for name in PHASE_SETTINGS}
        differing = {name: own for name, own in values.items() if own.count(own[0]) < len(own)}
        differing["steps"] = np.diff([0, *self.phase_ends, self.record["total_steps"]]).tolist()
        return {name: ", then ".join(map(_in_words, own)) for name, own in differing.items()}


def _in_words(value: Any) -> str:
    return " ".join(value) if isinstance(value, list) else "not set" if value is None else str(value)


def _read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The entries of a log. A line that is half written, or that a power cut has spoilt, is passed over."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            with contextlib.suppress(ValueError, RecursionError):
                line = json.loads(text)
                if isinstance(line, dict) and isinstance(line.get("step"), int):
                    yield line


def _read_series(path: Path) -> dict[str, Series]:
    pairs: dict[str, array.array[float]] = collections.defaultdict(lambda: array.array("d"))
    for line in _read_lines(path):
        step = line.pop("step")
        for field, content in line.items():
            named = {field: content}
            if isinstance(content, dict):
                named = {f"{field}/{key}": value for key, value in content.items()}
            for name, value in named.items():
                if value is None or isinstance(value, int | float):
                    pairs[name].extend((step, math.nan if value is None else value))
    return {name: Series(*np.array(values).reshape(-1, 2).T) for name, values in pairs.items()}
