"""The charts, as SVG. No run's name gets into one: the page's legend has them."""

import io
import math
import re
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tfbert.reports.history import BY_LAYER, RunHistory, Series

# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = (("solid", "-"), ("dashed", "--"), ("dotted", ":"))
_POINTS = 400
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a94a0",
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
}


def colour(run: int) -> str:
    return _COLOURS[run % len(_COLOURS)]


def dashes(run: int) -> tuple[str, str]:
    """A run's kind of line, by its names in CSS and in matplotlib."""
    return _DASHES[run // len(_COLOURS) % len(_DASHES)]


def curves(runs: Sequence[RunHistory], field: str, percent: bool = False, from_zero: bool = False) -> str:
    """One field of each run. A long log is drawn as means with their range behind them, so that no spike is lost."""
    with matplotlib.rc_context(_STYLE):
        axes = _axes("Step")
        for number, run in enumerate(runs):
            if field not in run.series:
                continue
            steps, low, mean, high = _downsampled(run.series[field])
            look: dict[str, Any] = {"color": colour(number), "gid": f"run-{number}"}
            marker = "o" if np.isfinite(mean).sum() <= 20 else ""
            axes.plot(steps, mean, linewidth=1.4, linestyle=dashes(number)[1], marker=marker, markersize=3.5, **look)
            if len(steps) < len(run.series[field].steps):
                axes.fill_between(steps, low, high, alpha=0.2, linewidth=0, **look)
            for restart in run.restarts:
                axes.axvline(restart["step"], linewidth=0.9, linestyle=":", **look)
            for end in run.phase_ends:
                axes.axvline(end, linewidth=0.6, **look)
        values = np.concatenate([run.series[field].values for run in runs if field in run.series])
        values = values[np.isfinite(values)]
        if not (percent or from_zero) and len(values) and 0 < 50 * values.min() < values.max():
            axes.set_yscale("log")
        elif from_zero or percent:
            axes.set_ylim(0, 1.08 * max(values.max(initial=0), 0) or 1)
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1) if percent else ticker.FuncFormatter(_number))
        axes.set_xlim(left=0)
        return _svg(axes, field)


def coverage(runs: Sequence[RunHistory]) -> str:
    """For models that abstain, the error among their answers as the cut-off falls, and the bound of --max-error."""
    with matplotlib.rc_context(_STYLE):
        axes = _axes("Texts answered")
        for number, run in enumerate(runs):
            if points := run.scores.get("coverage_curve"):
                look: dict[str, Any] = {"color": colour(number), "gid": f"run-{number}"}
                curve = ([point[name] for point in points] for name in ("coverage", "answered_error"))
                axes.plot(*curve, linewidth=1.4, linestyle=dashes(number)[1], **look)
                axes.plot(run.scores["coverage"], run.scores["answered_error"], marker="o", clip_on=False, **look)
                axes.axhline(100 * run.settings["max_error"], linewidth=0.6, **look)
        axes.set(xlim=(0, 100), ylim=(0, None))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(ticker.PercentFormatter())
        return _svg(axes, "coverage")


def layers_of(run: RunHistory) -> list[str]:
    """The layers for which a run has logged trust ratios, from the embeddings up to the heads."""
    names = [name.removeprefix(BY_LAYER) for name in run.series if name.startswith(BY_LAYER)]
    return sorted(names, key=lambda name: (name != "embeddings", name == "heads", len(name), name))


def trust_ratios(runs: Sequence[RunHistory], number: int) -> str:
    """One run's layers over time. The colours mean the same for all runs."""
    everything = np.concatenate([run.series[BY_LAYER + layer].values for run in runs for layer in layers_of(run)])
    positive = everything[np.isfinite(everything) & (everything > 0)]
    low, high = np.percentile(positive, [1, 99]) if len(positive) else (1, 1)
    scale = colors.LogNorm(low / 1.1, high * 1.1, clip=True)
    layers = layers_of(runs[number])
    with matplotlib.rc_context(_STYLE):
        axes = _axes("Step")
        axes.grid(False)
        for row, layer in enumerate(layers):
            steps, _, mean, _ = _downsampled(runs[number].series[BY_LAYER + layer])
            mesh = axes.pcolormesh([0, *steps], [row - 0.5, row + 0.5], mean[None], norm=scale, rasterized=True)
        every = 1 + len(layers) // 15
        axes.set_yticks(range(0, len(layers), every), [_printable(layer) for layer in layers[::every]])
        bar = axes.figure.colorbar(mesh, format=ticker.FuncFormatter(_number), ticks=np.geomspace(low, high, 4))
        bar.minorticks_off()
        bar.formatter = ticker.FuncFormatter(lambda value, _: f"{value:.2g}")
        return _svg(axes, f"trust-{number}")


def buckets(runs: Sequence[RunHistory]) -> str:
    """A bar for each bucket, at the length to which it is padded."""
    keys = sorted({key for run in runs for key in run.record["buckets"]["keys"]})
    with matplotlib.rc_context(_STYLE):
        axes = _axes("Padded length")
        for number, run in enumerate(runs):
            counts = np.array(run.record["buckets"]["counts"])
            width = 0.8 / len(runs)
            places = np.searchsorted(keys, run.record["buckets"]["keys"]) + width * (number + 0.5) - 0.4
            axes.bar(places, counts / counts.sum(), width, color=colour(number), gid=f"run-{number}")
        every = 1 + len(keys) // 14
        axes.set_xticks(range(0, len(keys), every), [str(key) for key in keys[::every]])
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        return _svg(axes, "buckets")


def lengths(runs: Sequence[RunHistory]) -> str:
    with matplotlib.rc_context(_STYLE):
        axes = _axes("Tokens")
        for number, run in enumerate(runs):
            if counts := run.record.get("lengths"):
                look: dict[str, Any] = {"color": colour(number), "linestyle": dashes(number)[1], "gid": f"run-{number}"}
                axes.stairs(np.divide(counts, sum(counts)), np.arange(len(counts) + 1) - 0.5, linewidth=1.4, **look)
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        return _svg(axes, "lengths")


def _downsampled(series: Series) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The last step, the lowest, the mean and the highest value of each of at most _POINTS stretches."""
    steps, values = series
    starts = np.arange(0, len(steps), math.ceil(len(steps) / _POINTS))
    finite = np.isfinite(values)
    values = np.where(finite, values, np.nan)
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(finite.astype(int), starts)
    return np.maximum.reduceat(steps, starts), np.fmin.reduceat(values, starts), means, np.fmax.reduceat(values, starts)


def _axes(label: str) -> Axes:
    axes = Figure(figsize=(4.4, 2.6), layout="constrained").subplots()
    axes.set_xlabel(label)
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(_number))
    return axes


def _number(value: float, _: int | None = None) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.5g}"


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text[:30]))


def _svg(axes: Axes, name: str) -> str:
    """The chart as SVG for inside a page: what belongs to a run has its class, and no id is another chart's."""
    text = io.StringIO()
    figure = axes.get_figure(root=True)
    assert figure
    with matplotlib.rc_context({"svg.hashsalt": ascii(name)}):
        figure.savefig(text, format="svg", dpi=150, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = re.sub(r'<g id="(run-\d+)"', r'<g class="\1"', text.getvalue()[text.getvalue().index("<svg") :])
    return re.sub(r'<g id="[^"]*"', "<g", svg)
