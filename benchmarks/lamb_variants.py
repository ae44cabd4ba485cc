"""Held-out loss against tokens, for the LAMB variants and AdamW at two batch sizes, and for both initialisations.

Each setting gets a fair rate: from a first guess, the rate is multiplied or divided by 2.5 until neither helps.
The large batch then takes the best rate times the square root of the batches' ratio, and lower ones while they help.
Every run is `tfbert pretrain` on one core, so the same command again goes on where it was.

    python benchmarks/lamb_variants.py --corpus wikipedia/ --output benchmarks/results/lamb_variants.json
"""

import argparse
import json
import math
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import commands
from study import Corpus

from tfbert import files

MODEL = "--model tiny --no-nsp --dropout 0 --max-length 32 --mask-prob 0.2 --batching pack --num-buckets 3 --xla"
MODEL += " --schedule linear"
SMALL_BATCH, LARGER_BY, RATE_STEP, POINTS = 16, 16, 2.5, 6


class Setting(NamedTuple):
    name: str
    flags: str
    first_guess: float
    init: str = "local"


SETTINGS = (
    Setting("LAMB", "", 4e-3),
    Setting("AdamW", "--optimizer adamw", 1e-3),
    Setting("LAMB, ratio at most 0.1", "--max-trust-ratio 0.1", 1e-2),
    Setting("LAMB, gluonnlp", "--lamb-variant gluonnlp", 4e-3),
    Setting("LAMB, gluonnlp-bias-corrected", "--lamb-variant gluonnlp-bias-corrected", 4e-3),
    Setting("LAMB, --init bert", "", 4e-3, "bert"),
    Setting("AdamW, --init bert", "--optimizer adamw", 1e-3, "bert"),
    Setting("LAMB, ratio at most 0.1, --init bert", "--max-trust-ratio 0.1", 1e-2, "bert"),
)
# It differs from LAMB only where a ratio is above 10, so it takes LAMB's rate.
UNCLIPPED = Setting("LAMB, addons", "--lamb-variant addons", 0)


class Study:
    def __init__(self, corpus: Corpus, tokens: int) -> None:
        self.work, self.runs = corpus.folder, []
        self.flags = [*MODEL.split(), "--train", corpus.train, "--eval", corpus.held_out, "--vocab", corpus.vocab]
        self.flags += ["--cache-dir", self.work / "cache"]
        found = json.loads(commands.run(commands.tfbert("buckets", "--json", *self.flags)))
        self.length = sum(found["tokens"]) / sum(found["counts"])
        # All runs see the same sequences, and are evaluated after the same ones.
        self.sequences = round(tokens / self.length / (unit := SMALL_BATCH * LARGER_BY * POINTS)) * unit
        self._free_cores: queue.Queue[int] = queue.Queue()
        for core in commands.CORES:
            self._free_cores.put(core)

    def train(self, setting: Setting, rate: float, batch: int = SMALL_BATCH, seed: int = 0) -> float:
        """Returns the final loss."""
        steps, rate = self.sequences // batch, float(f"{rate:.3g}")
        flags = [*setting.flags.split(), "--init", setting.init, "--learning-rate", rate, "--seed", seed]
        flags += ["--total-batch-size", batch, "--steps", steps, "--eval-every", steps // POINTS]
        run = self.work / "runs" / files.digest([MODEL, flags])[:12]
        if not (run / "model").exists():
            core = self._free_cores.get()
            try:
                rest = ["--log-every", steps // POINTS, "--checkpoint-every", steps // POINTS, "--output", run]
                commands.run(commands.tfbert("pretrain", *self.flags, *flags, *rest, cores=[core]))
            except SystemExit as error:
                if "has not been finite" not in str(error):
                    raise
                print(f"{setting.name}, batch {batch}, rate {rate:g}: diverged", flush=True)
                return math.inf
            finally:
                self._free_cores.put(core)
        lines = [line for line in commands.read_lines(run / "metrics.jsonl") if "eval_loss" in line]
        result = {"setting": setting.name, "total_batch_size": batch, "learning_rate": rate, "seed": seed}
        result |= {
            "tokens": [round(line["step"] * batch * self.length) for line in lines],
            "held_out_loss": [round(line["eval_loss"], 4) for line in lines],
            "ratios_clipped": lines[-1].get("trust_ratio_clipped_so_far"),
        }
        self.runs.append(result)
        self.word_frequency_loss = lines[-1]["eval_word_frequency_loss"]
        print(f"{setting.name}, batch {batch}, rate {rate:g}, seed {seed}: {lines[-1]['eval_loss']:.3f}", flush=True)
        return lines[-1]["eval_loss"]

    def examine(self, setting: Setting) -> dict[str, Any]:
        losses: dict[int, float] = {}  # By the power of RATE_STEP.
        best = 0
        while untried := [power for power in (best, best + 1, best - 1) if power not in losses]:
            losses[untried[0]] = self.train(setting, setting.first_guess * RATE_STEP ** untried[0])
            best = min(losses, key=losses.__getitem__)
        rate = setting.first_guess * RATE_STEP**best
        result = {"learning_rate": float(f"{rate:.3g}"), "small_batch": losses[best]}
        if setting.init == "local":
            result |= self.examine_large_batch(setting, rate * LARGER_BY**0.5)
        if setting in SETTINGS[:2]:
            result["small_batch_with_another_seed"] = self.train(setting, rate, seed=1)
        return result

    def examine_large_batch(self, setting: Setting, rate: float) -> dict[str, float]:
        scaled = best = self.train(setting, rate, SMALL_BATCH * LARGER_BY)
        while (lower := self.train(setting, rate / RATE_STEP, SMALL_BATCH * LARGER_BY)) < best:
            best, rate = lower, rate / RATE_STEP
        return {"large_batch": scaled, "large_batch_at_best_rate": best, "large_batch_best_rate": float(f"{rate:.3g}")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", nargs="+", required=True, help="Its last documents are held out.")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=1_600_000, help="Of each run.")
    parser.add_argument("--work", type=Path, default=commands.WORK / "convergence", help="Where the runs are kept.")
    arguments = parser.parse_args()
    study = Study(Corpus(arguments.corpus, arguments.work), arguments.tokens)
    with ThreadPoolExecutor(len(SETTINGS)) as pool:
        best = dict(zip((setting.name for setting in SETTINGS), pool.map(study.examine, SETTINGS), strict=True))
        rate = best["LAMB"]["learning_rate"]
        large = pool.submit(study.train, UNCLIPPED, rate * LARGER_BY**0.5, SMALL_BATCH * LARGER_BY)
        small = study.train(UNCLIPPED, rate)
        best[UNCLIPPED.name] = {"learning_rate": rate, "small_batch": small, "large_batch": large.result()}
    runs = sorted(study.runs, key=lambda run: [*run.values()][:4])
    result = {"flags": MODEL, "word_frequency_loss": study.word_frequency_loss, "best": best, "runs": runs}
    files.write_json(arguments.output, result)


if __name__ == "__main__":
    main()
