"""Draws the charts of the docs from benchmarks/results/. It needs matplotlib.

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
        rates = {name: found["tokens_per_second"] for name, found in results[f"{size}_bfloat16"]["contenders"].items()}
        for name, rate in sorted(rates.items(), key=lambda item: item[1]["median"]):
            spread = [[rate["median"] - rate["min"]], [rate["max"] - rate["median"]]]
            bar = panel.barh(name, rate["median"], xerr=spread, color=OURS if "tfbert" in name else THEIRS)
            panel.bar_label(bar, [f"{rate['median']:,.0f}"], label_type="center", color="white")
        panel.set(title=f"{size}, length 128, bfloat16", xlabel="Real tokens a second")
    return figure


def lamb_variants(results: dict[str, Any]) -> Figure:
    small, large = sorted({run["total_batch_size"] for run in results["runs"]})
    # For each panel: the end of its settings' names, its batch, and the key of the final loss that picks the run.
    views = {
        f"Batch {small}": ("", small, "small_batch"),
        f"Batch {large}, rate scaled by the square root": ("", large, "large_batch"),
        f"Batch {large}, best rate": ("", large, "large_batch_at_best_rate"),
        f"Batch {small}, --init bert": (", --init bert", small, "small_batch"),
    }
    names = [name for name in results["best"] if "--init" not in name]
    figure, panels = plt.subplots(2, 2, figsize=(10, 7), sharex=True, sharey=True, layout="constrained")
    for panel, (title, (suffix, batch, key)) in zip(panels.flat, views.items(), strict=True):
        for number, name in enumerate(names):
            if (loss := results["best"].get(name + suffix, {}).get(key)) is None:
                continue
            wanted = (name + suffix, batch, round(loss, 4))
            for run in results["runs"]:
                if (run["setting"], run["total_batch_size"], run["held_out_loss"][-1]) == wanted:
                    style = {"color": f"C{number}", "linestyle": ":" if "addons" in name else "-", "marker": "."}
                    panel.plot([tokens / 1e6 for tokens in run["tokens"]], run["held_out_loss"], label=name, **style)
        panel.axhline(results["word_frequency_loss"], color=THEIRS, linestyle="--", label="Guessing by word frequency")
        panel.set(title=title, xlabel="Millions of tokens", ylabel="Held-out loss")
        panel.label_outer()
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def convergence(results: dict[str, Any]) -> Figure:
    figure, (ladder, race) = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
    for row in (row for row in results["ladder"] if row["kept"]):
        label = row["change"] if row["rung"] == "start" else f"+ {row['rung']}: {row['change']}"
        ladder.plot([tokens / 1e6 for tokens in row["tokens"]], row["held_out_loss"], marker=".", label=label)
    ladder.axhline(results["word_frequency_loss"], color=THEIRS, linestyle="--", label="Guessing by word frequency")
    ladder.set(title="One change at a time", xlabel="Millions of tokens", ylabel="Held-out loss")
    ladder.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))

    found = results["tokens"]
    for seed, curve in enumerate(found["peer_curves"]):
        label = None if seed else "transformers, tuned: during a run"
        race.plot([tokens / 1e6 for tokens in curve["tokens"]], curve["held_out_loss"], color=THEIRS, label=label)
    ends = [int(tokens) / 1e6 for tokens in found["losses"]]
    for seed, losses in enumerate(zip(*found["losses"].values(), strict=True)):
        race.plot(ends, losses, color=OURS, marker="o", label=None if seed else "tfbert: at the ends of runs")
    race.axhline(found["goal"], color=THEIRS, linestyle=":")
    race.set(title="The race, with two seeds", xlabel="Millions of tokens")
    race.legend(frameon=False, fontsize="small")
    return figure


def main() -> None:
    plt.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    )
    for draw in (throughput, lamb_variants, convergence):
        if not (path := ROOT / "benchmarks/results" / f"{draw.__name__}.json").exists():
            continue
        draw(json.loads(path.read_text())).savefig(
            ROOT / "docs/images" / f"{draw.__name__}.svg", metadata={"Date": None, "Creator": None}
        )


if __name__ == "__main__":
    main()
