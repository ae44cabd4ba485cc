"""At mini: the `small-from-scratch` recipe against `modern-mini` for as long, by loss and by fine-tuned scores."""

import csv
import json
import random
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import commands
from study import Corpus, Results, Settings, as_flags, timed, tune

from tfbert import files

# Both train and are scored at the recipe's length, as BERT knows no position beyond it.
OLD: Settings = {"model": "mini", "config": "small-from-scratch"}
NEW: Settings = {"model": "modern-mini", "max_length": 32, "total_batch_size": 64, "batching": "pack", "num_buckets": 3}
OLD_RATES = [1.3e-2, 6.5e-3]  # The recipe's own, which was chosen at tiny, and half of it.
TRIAL_STEPS, HELD_OUT_ROWS = 300, 1000
FINETUNING_RATES, SEEDS = [6.25e-5, 1.25e-4, 2.5e-4, 5e-4, 1e-3, 2e-3], (0, 1)


class EqualTime:
    def __init__(self, corpus: Corpus, results: Results, sst2: Path, banking77: Path) -> None:
        self._corpus, self._results = corpus, results
        self._tasks = finetuning_tasks(sst2, banking77, corpus.folder)

    def compare(self) -> dict[str, Any]:
        return {
            name: {"settings": settings, **self._pretrained(settings), **self.scores(settings)}
            for name, settings in self.pretrain_both().items()
        }

    def pretrain_both(self) -> dict[str, Settings]:
        """The part that is timed."""
        old = min((OLD | {"learning_rate": rate} for rate in OLD_RATES), key=lambda one: self._pretrained(one)["loss"])
        seconds = self._pretrained(old)["seconds"]
        trial = self._pretrained(NEW | {"steps": TRIAL_STEPS})
        spare = (seconds - trial["seconds"]) * 0.97  # So that it surely takes no longer.
        new = NEW | {"steps": TRIAL_STEPS + int(spare / trial["step_seconds"] // 50 * 50)}
        self._pretrained(new)
        return {"small-from-scratch": old, "modern-mini": new}

    def _pretrained(self, settings: Settings) -> dict[str, Any]:
        return self._results.of_run(" ".join(["tfbert", *as_flags(settings)]), lambda: self._pretrain(settings))

    def _pretrain(self, settings: Settings) -> dict[str, Any]:
        corpus, run = self._corpus, self._folder(settings)
        shutil.rmtree(run, ignore_errors=True)
        own = {"train": corpus.train, "eval": corpus.held_out, "vocab": corpus.vocab, "workers": len(commands.CORES)}
        with tempfile.TemporaryDirectory() as cache:
            output, seconds = timed(
                commands.tfbert("pretrain", *as_flags(settings | own | {"cache_dir": cache, "output": run}))
            )
        lines = commands.read_lines(run / "metrics.jsonl")
        return {
            "loss": round(json.loads(output)["mlm_loss"], 4),
            "seconds": seconds,
            "step_seconds": round(
                statistics.fmean(line["step_seconds"] for line in lines if not line["new_shapes"]), 4
            ),
            "tokens": round(statistics.fmean(line["tokens"] for line in lines) * lines[-1]["step"], -4),
        }

    def scores(self, start: Settings) -> dict[str, Any]:
        """The last model of each run, at the rate that is best with the first seed."""
        scores = {}
        for task in self._tasks:

            def error(settings: Settings, task: str = task) -> float:
                return 100 - self._accuracy(start, task, settings)

            best = tune(error, {"learning_rate": 5e-4, "seed": SEEDS[0]}, {"learning_rate": FINETUNING_RATES})
            accuracies = [self._accuracy(start, task, best | {"seed": seed}) for seed in SEEDS]
            scores[task] = {"learning_rate": best["learning_rate"], "accuracy": accuracies}
        return scores

    def _accuracy(self, start: Settings, task: str, settings: Settings) -> float:
        def finetune() -> dict[str, float]:
            if not (self._folder(start) / "model").exists():
                self._pretrain(start)
            return finetuned(self._folder(start), self._tasks[task] | settings)

        name = " ".join([task, *as_flags(settings), "from", *as_flags(start)])
        return self._results.of_run(name, finetune)["accuracy"]

    def _folder(self, settings: Settings) -> Path:
        return self._corpus.folder / "models" / files.digest(settings)[:12]


def finetuning_tasks(sst2: Path, banking77: Path, folder: Path) -> dict[str, Settings]:
    return {
        "Banking77": _split(banking77, folder) | {"label_column": "category", "epochs": 3},
        "SST-2": {"train": sst2 / "train.tsv", "eval": sst2 / "dev.tsv", "steps": 800},
    }


def finetuned(model: Path, settings: Settings) -> dict[str, float]:
    """The score of the run's last model."""
    with tempfile.TemporaryDirectory() as run:
        flags = as_flags(settings | {"init_from": model, "keep_best": False, "output": run})
        scores = json.loads(commands.run(commands.tfbert("finetune", "classify", *flags)))
    return {"accuracy": round(scores["accuracy"], 2)}


def _split(table: Path, folder: Path) -> Settings:
    with table.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    random.Random(0).shuffle(rows)
    paths = {name: folder / f"banking77-{name}.csv" for name in ("train", "eval")}
    for name, part in (("train", rows[HELD_OUT_ROWS:]), ("eval", rows[:HELD_OUT_ROWS])):
        with paths[name].open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *part])
    return paths
