"""Runs of `tfbert pretrain` from scratch on a study's corpus, all scored on the same held-out masks."""

import functools
import json
import math
import shutil
from pathlib import Path
from typing import Any

import commands
from study import Corpus, Results, Settings, as_flags, tune

from tfbert import files

SCORED_ALIKE: Settings = {"max_length": 64, "nsp": False, "eval_mask_prob": 0.15}
RATES = [6.25e-5 * 2**power for power in range(11)]
POINTS = 4


class ScratchRuns:
    """`tokens`, among the settings, stands for the steps that take so many.

    `first_phase` is a share of those tokens, with the length and the batch size at which they are trained on.
    """

    def __init__(self, corpus: Corpus, results: Results) -> None:
        self._corpus, self._results = corpus, results

    def at_best_rate(self, settings: Settings) -> Settings:
        return tune(self.loss, settings, {"learning_rate": RATES})

    def loss(self, settings: Settings) -> float:
        return self.curve(settings)["held_out_loss"][-1] or math.inf

    def curve(self, settings: Settings) -> dict[str, Any]:
        return self._results.of_run(" ".join(["tfbert", *as_flags(settings)]), lambda: self._train(settings))

    def flags(self, settings: Settings) -> list[object]:
        """All but --output."""
        settings = SCORED_ALIKE | settings
        if first_phase := settings.pop("first_phase", None):
            settings["config"] = self._write_phases(settings, *first_phase)
            del settings["tokens"]
        if tokens := settings.pop("tokens", None):
            settings["steps"] = round(tokens / self._tokens_a_step(settings))
        corpus = self._corpus
        return [*as_flags(settings), "--train", corpus.train, "--eval", corpus.held_out, "--vocab", corpus.vocab]

    def _write_phases(self, settings: Settings, share: float, length: int, batch: int) -> Path:
        first = {"max_length": length, "total_batch_size": batch}
        first["steps"] = round(share * settings["tokens"] / self._tokens_a_step(first))
        phases = [first, {"steps": round((1 - share) * settings["tokens"] / self._tokens_a_step(settings))}]
        path = self._corpus.folder / f"phases-{files.digest(phases)[:12]}.yaml"
        files.write_json(path, {"phases": phases})
        return path

    def _tokens_a_step(self, settings: Settings) -> float:
        return settings["total_batch_size"] * _mean_length(self._corpus, settings["max_length"])

    def _train(self, settings: Settings) -> dict[str, Any]:
        """A run that diverges has the loss None."""
        run, per_step = self._folder(settings), self._tokens_a_step(SCORED_ALIKE | settings)
        interval = 0 if "first_phase" in settings else math.ceil(settings["tokens"] / per_step / POINTS)
        flags = [*self.flags(settings), "--eval-every", interval, "--output", run]
        try:
            commands.run(commands.tfbert("pretrain", *flags))
        except SystemExit as error:
            if "lower --learning-rate" not in str(error):
                raise
            return {"tokens": [settings["tokens"]], "held_out_loss": [None]}
        lines = [line for line in commands.read_lines(run / "metrics.jsonl") if "eval_loss" in line]
        self._results.update(word_frequency_loss=round(lines[-1]["eval_word_frequency_loss"], 4))
        shutil.rmtree(run)
        if not interval:
            return {"tokens": [settings["tokens"]], "held_out_loss": [round(lines[-1]["eval_loss"], 4)]}
        return {
            "tokens": [round(line["step"] * per_step) for line in lines],
            "held_out_loss": [round(line["eval_loss"], 4) for line in lines],
        }

    def _folder(self, settings: Settings) -> Path:
        return self._corpus.folder / "runs" / files.digest(settings)[:12]


@functools.cache
def _mean_length(corpus: Corpus, max_length: int) -> float:
    flags = ["--train", corpus.train, "--vocab", corpus.vocab, "--no-nsp", "--max-length", max_length]
    found = json.loads(commands.run(commands.tfbert("buckets", "--json", *flags)))
    return sum(found["tokens"]) / sum(found["counts"])
