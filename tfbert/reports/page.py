"""Chooses what the page shows, and fills its template."""

import collections
import dataclasses
import datetime
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import jinja2
import numpy as np

from tfbert.config import flag
from tfbert.reports import charts
from tfbert.reports.history import RunHistory
from tfbert.run_folder import is_score
from tfbert.version import __version__

_PLACES = ("train", "eval", "unlabelled", "init_from", "model", "vocab", "add_tokens", "teacher", "cache_dir", "output")
_CLASSES_SHOWN = 500
_CELL_CHARACTERS = 500


class Chart(NamedTuple):
    title: str
    svg: str
    run: int | None = None  # Where it shows only one.


class Comparison(NamedTuple):
    """A row of a table that has a column for each run."""

    name: str
    cells: list[str]  # One for each run.


class Listing(NamedTuple):
    """A table of one run's classes or mistakes."""

    title: str
    names: list[str]
    rows: list[list[str]]


def render_page(runs: Sequence[RunHistory]) -> str:
    """The page that compares these runs. It may be passed on, so it names no folder above a file or a run."""
    runs = _with_short_names(runs)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    settings = _rows([_as_flags(run.settings) for run in runs])
    settings = [row for row in settings if row.name != "--output"] + _rows([_circumstances(run) for run in runs])
    sections = {
        "Learning": list(_learning(runs)),
        "Held-out scores": list(_held_out(runs)),
        "Trust ratios": list(_trust_ratios(runs)),
        "Speed and padding": list(_speed(runs)),
    }
    page = template.render(
        runs=runs,
        looks=[f"{charts.dashes(number)[0]} {charts.colour(number)}" for number in range(len(runs))],
        summary=_rows([_summary(run) for run in runs]),
        sections=sections,
        details=[(number, table) for number, run in enumerate(runs) for table in _details(run.scores)],
        restarts=[(number, _restart(start)) for number, run in enumerate(runs) for start in run.restarts],
        differing=[row for row in settings if len(set(row.cells)) > 1],
        shared=[row for row in settings if len(set(row.cells)) == 1],
        verdicts=[(number, run.scores["verdict"]) for number, run in enumerate(runs) if "verdict" in run.scores],
        written=f"{_moment(datetime.datetime.now().timestamp())} by tfbert {__version__}",
    )
    return page.encode(errors="replace").decode()  # A file's name need not be text.


def _with_short_names(runs: Sequence[RunHistory]) -> list[RunHistory]:
    """The runs, named by their last folders. Those that would share a name are numbered."""
    names = [_short(run.name) for run in runs]
    counts = collections.Counter(names)
    return [
        dataclasses.replace(run, name=name if counts[name] == 1 else f"{name} ({number})")
        for number, (run, name) in enumerate(zip(runs, names, strict=True), 1)
    ]


def _as_flags(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {flag(name): _short(value) if name in _PLACES else value for name, value in settings.items()}


def _short(place: Any) -> Any:
    if isinstance(place, list):
        return [_short(one) for one in place]
    return (PurePath(place).name or ".") if isinstance(place, str) else place


def _curves(runs: Sequence[RunHistory], title: str, field: str, **look: bool) -> Iterator[Chart]:
    if any(field in run.series for run in runs):
        yield Chart(title, charts.curves(runs, field, **look))


def _fields(runs: Sequence[RunHistory]) -> list[str]:
    return list(dict.fromkeys(field for run in runs for field in run.series))


def _repeats_loss(runs: Sequence[RunHistory], field: str, total: str) -> bool:
    """Whether the field is the only term of every run's loss, and so would give the same chart as the `total`."""
    pairs = [(run.series[field].values, run.series[total].values) for run in runs if {field, total} <= set(run.series)]
    return field != total and bool(pairs) and all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def _learning(runs: Sequence[RunHistory]) -> Iterator[Chart]:
    yield from _curves(runs, "Loss", "loss")
    for field in _fields(runs):
        if field.endswith("_loss") and not field.startswith("eval_") and not _repeats_loss(runs, field, "loss"):
            yield from _curves(runs, field, field)
    yield from _curves(runs, "Learning rate", "learning_rate", from_zero=True)
    yield from _curves(runs, "Gradient norm, before clipping", "grad_norm")
    yield from _curves(runs, "Loss scale", "loss_scale")


def _held_out(runs: Sequence[RunHistory]) -> Iterator[Chart]:
    constants = ("eval_word_frequency_loss", "eval_majority_accuracy", "eval_tfidf_")
    scores = (field for field in _fields(runs) if field.startswith("eval_") and is_score(field))
    for field in scores:
        if not field.startswith(constants) and not _repeats_loss(runs, field, "eval_loss"):
            yield from _curves(runs, field.removeprefix("eval_"), field)
    if any("coverage_curve" in run.scores for run in runs):
        yield Chart("Wrong answers against texts answered; a dot is the model's cut-off", charts.coverage(runs))


def _trust_ratios(runs: Sequence[RunHistory]) -> Iterator[Chart]:
    yield from _curves(runs, "Median, before clipping", "trust_ratio_median")
    yield from _curves(runs, "Share that was clipped", "trust_ratio_clipped", percent=True)
    for number, run in enumerate(runs):
        if charts.layers_of(run):
            yield Chart(f"By layer: {run.name}", charts.trust_ratios(runs, number), number)


def _speed(runs: Sequence[RunHistory]) -> Iterator[Chart]:
    yield from _curves(runs, "Throughput: real tokens a second", "tokens_per_second", from_zero=True)
    yield from _curves(runs, "Padding", "padding_fraction", percent=True)
    yield Chart("Buckets: share of the sequences", charts.buckets(runs))
    if any(run.record.get("lengths") for run in runs):
        yield Chart("Lengths: share of the sequences", charts.lengths(runs))


def _summary(run: RunHistory) -> dict[str, Any]:
    def finite(field: str) -> np.ndarray:
        values = run.series[field].values if field in run.series else np.zeros(0)
        return values[np.isfinite(values)]

    total = run.record["total_steps"]
    ending = "finished" if run.step >= total else "stopped early"
    speeds = finite("tokens_per_second")
    padding = finite("padding_fraction")
    tokens = finite("tokens")
    padded = 0 < len(padding) == len(tokens) and padding.max() < 1
    summary = {
        "Task": run.record["task"],
        "State": ending if run.finished else "not finished",
        "Step": f"{run.step:,} of {_show(total)}",
        "Last logged": _moment(finite("time")[-1]) if len(finite("time")) else None,
        "Last loss": _rounded(run.series["loss"].values[-1]) if "loss" in run.series else None,
        "Tokens a second, median": round(np.median(speeds)) if len(speeds) else None,
        "Padding of the logged steps": f"{np.average(padding, weights=tokens / (1 - padding)):.1%}" if padded else None,
        "Restarts": len(run.restarts),
    }
    if run.phase_ends:
        summary["Phases change after step (solid lines)"] = ", ".join(f"{end:,}" for end in run.phase_ends)
    kind = "On training rows" if run.scores.get("is_training_score") else "Held out"
    if run.scores:
        summary[f"{kind}: step"] = run.scores.get("step")
    return summary | {f"{kind}: {name}": _rounded(value) for name, value in run.scores.items() if is_score(name)}


def _details(scores: Mapping[str, Any]) -> Iterator[Listing]:
    classes = [{"label": label, **found} for label, found in scores.get("per_class", {}).items()]
    tables = {
        "Classes, the weakest first": sorted(classes, key=lambda found: found["f1"])[:_CLASSES_SHOWN],
        "The most confused pairs": scores.get("confusions"),
        "The most confident mistakes": scores.get("mistakes"),
    }
    for title, rows in tables.items():
        if rows:
            names = list(dict.fromkeys(name for row in rows for name in row))
            cells = [[_show(_rounded(row.get(name)))[:_CELL_CHARACTERS] for name in names] for row in rows]
            yield Listing(title, [name.replace("_", " ").capitalize() for name in names], cells)


def _circumstances(run: RunHistory) -> dict[str, Any]:
    versions = {f"Version of {name}": version for name, version in run.record.get("versions", {}).items()}
    return {"Fingerprint of the training data": str(run.record.get("data_fingerprint", ""))[:24], **versions}


def _restart(start: Mapping[str, Any]) -> list[str]:
    changed = "; ".join(f"{name} {_show(value)}" for name, value in _as_flags(start.get("changed", {})).items())
    return [_show(start["step"]), _moment(start.get("time")), _show(start.get("workers")), changed]


def _rows(columns: Sequence[Mapping[str, Any]]) -> list[Comparison]:
    names = dict.fromkeys(name for column in columns for name in column)
    return [Comparison(name, [_show(column.get(name)) for column in columns]) for name in names]


def _rounded(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.4g}" if math.isfinite(value) else "not finite"
    return value


def _show(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_show, value)) or "–"
    if type(value) is int:
        return f"{value:,}"
    if value is None:
        return "–"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _moment(seconds: Any) -> str:
    try:
        return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
    except (TypeError, ValueError, OverflowError, OSError):
        return "–"
