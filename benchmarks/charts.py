"""Draws the charts of docs/performance.md from benchmarks/results/. It needs matplotlib.

python benchmarks/charts.py
"""

import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
OURS, THEIRS = "#d9531e", "#8a94a0"


def throughput(results: dict[str, Any]) -> Figure:
    figure, panels = plt.subplots(1, 2, figsize=(11, 3.4), layout="constrained")
    for panel, size in zip(panels, ("mini", "base"), strict=True):
        rates = {name: found["tokens_per_second"] for name, found in results[size]["contenders"].items()}
        for name, rate in sorted(rates.items(), key=lambda item: item[1]["median"]):
            spread = [[rate["median"] - rate["min"]], [rate["max"] - rate["median"]]]
            bar = panel.barh(name, rate["median"], xerr=spread, color=OURS if "tfbert" in name else THEIRS)
            panel.bar_label(bar, [f"{rate['median']:,.0f}"], label_type="center", color="white")
        panel.set(title=f"{size}, length 128", xlabel="Real tokens a second")
    return figure


def convergence(results: dict[str, Any]) -> Figure:
    figure, panels = plt.subplots(1, 3, figsize=(11, 4.4), sharey=True, layout="constrained")
    small, large = sorted({run["total_batch_size"] for run in results["runs"]})
    names = [name for name in results["best"] if "--init" not in name]
    for run in results["runs"]:
        name, from_bert = run["setting"].removesuffix(", --init bert"), "--init" in run["setting"]
        is_best = run["learning_rate"] == results["best"][run["setting"]]["learning_rate"]
        if run["seed"] or (run["total_batch_size"] == small and not is_best):
            continue
        panel = panels[2 if from_bert else int(run["total_batch_size"] == large)]
        style = {"color": f"C{names.index(name)}", "linestyle": ":" if "addons" in name else "-", "marker": "."}
        label = name if panel is panels[0] else None
        panel.plot([tokens / 1e6 for tokens in run["tokens"]], run["held_out_loss"], label=label, **style)
    titles = (f"--init local, batch {small}", f"--init local, batch {large}", f"--init bert, batch {small}")
    for panel, title in zip(panels, titles, strict=True):
        label = "Guessing by word frequency" if panel is panels[0] else None
        panel.axhline(results["word_frequency_loss"], color=THEIRS, linestyle="--", label=label)
        panel.set(title=title, xlabel="Millions of tokens")
    panels[0].set(ylabel="Held-out loss")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def main() -> None:
    plt.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    )
    for draw in (throughput, convergence):
        if not (path := ROOT / "benchmarks/results" / f"{draw.__name__}.json").exists():
            continue
        draw(json.loads(path.read_text())).savefig(
            ROOT / "docs/images" / f"{draw.__name__}.svg", metadata={"Date": None, "Creator": None}
        )


if __name__ == "__main__":
    main()
