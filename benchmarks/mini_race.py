"""The race to a good model at mini: `modern-mini` against transformers' BERT-mini, by loss and by fine-tuned scores.

    python benchmarks/mini_race.py --corpus wikipedia/ --sst2 SST-2/ --banking77 train.csv

Each command has one core, and its time is the seconds of CPU that it takes, so the machine may have other work. All of
it takes about an hour. A run that the results hold already is not made again.
"""

import argparse
import functools
import itertools
import os
import shutil
from pathlib import Path
from typing import Any

import commands
import tuned_peer
from equal_time import finetuned, finetuning_tasks
from scratch_runs import ScratchRuns
from study import Corpus, Results, Settings, as_flags, tune, with_cpu_seconds

from tfbert import files

# What tuning found at tiny. Only the peer's rate is searched again. Ours is tiny's, halved for twice the width.
PEER: Settings = tuned_peer.FIRST_GUESS | {"short_share": 0.2, "mask_prob": 0.45}
PEER |= {"layers": 4, "width": 256, "tokens": 2_000_000}
OURS: Settings = {"model": "modern-mini", "total_batch_size": 32, "learning_rate": 4e-3, "mask_prob": 0.5}
PEER_RATES = [2.5e-4, 5e-4, 1e-3]  # At 2e-3 it hardly learns.
TOKENS_APART = 200_000
FINETUNING: Settings = {"learning_rate": 5e-4, "dropout": 0.1}


class MiniRace:
    def __init__(self, corpus: Corpus, results: Results) -> None:
        self._corpus, self._results = corpus, results

    def peer(self, settings: Settings) -> dict[str, Any]:
        def train() -> dict[str, Any]:
            folder = self.folder(settings)
            command = tuned_peer.TunedPeer(self._corpus, self._results).command(settings | {"output": folder})
            curve, seconds = with_cpu_seconds(command)
            shutil.copy(self._corpus.vocab, folder)
            return {"loss": curve["held_out_loss"][-1], "cpu_seconds": seconds}

        return self._results.of_run(" ".join(["transformers", *as_flags(settings)]), train)

    def ours(self, settings: Settings) -> dict[str, Any]:
        def train() -> dict[str, Any]:
            folder = self.folder(settings)
            shutil.rmtree(folder, ignore_errors=True)
            flags = ScratchRuns(self._corpus, self._results).flags(settings)
            command = commands.tfbert("pretrain", *flags, "--cache-dir", folder / "cache", "--output", folder / "run")
            scores, seconds = with_cpu_seconds(command)
            return {"loss": round(scores["loss"], 4), "cpu_seconds": seconds}

        return self._results.of_run(" ".join(["tfbert", *as_flags(settings)]), train)

    def reaching(self, goal: float) -> Settings:
        """Our shortest run that is as good."""
        runs = (OURS | {"tokens": tokens} for tokens in itertools.count(2 * TOKENS_APART, TOKENS_APART))
        return next(run for run in runs if self.ours(run)["loss"] <= goal)

    def folder(self, settings: Settings) -> Path:
        return self._corpus.folder / "models" / files.digest(settings)[:12]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", nargs="+", required=True, help="Its last documents are held out.")
    parser.add_argument("--sst2", type=Path, required=True, help="A folder with train.tsv and dev.tsv.")
    parser.add_argument("--banking77", type=Path, required=True, help="Its train.csv.")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results/mini_race.json")
    options = parser.parse_args()
    os.sched_setaffinity(0, commands.CORES[-1:])
    corpus, results = Corpus(options.corpus, commands.WORK / "convergence"), Results(options.output)
    race = MiniRace(corpus, results)

    peer = tune(lambda settings: race.peer(settings)["loss"], PEER, {"learning_rate": PEER_RATES})
    ours = race.reaching(race.peer(peer)["loss"])
    results.update(machine=commands.machine(), transformers=peer | race.peer(peer), tfbert=ours | race.ours(ours))
    models = {"transformers": race.folder(peer), "tfbert": race.folder(ours) / "run"}
    for task, settings in finetuning_tasks(options.sst2, options.banking77, corpus.folder).items():
        for trainer, model in models.items():
            results.of_run(f"{task} from {trainer}", functools.partial(finetuned, model, settings | FINETUNING))


if __name__ == "__main__":
    main()
