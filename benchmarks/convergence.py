"""How soon a model from scratch gets good: what each part of the recipe gains, and a race with a tuned transformers.

    python benchmarks/convergence.py --corpus wikipedia/ --sst2 SST-2/ --banking77 train.csv

A run that the results hold already is not made again, so delete them to start over. Do so before adding any: the runs
in results/convergence.json were scored on other held-out masks than tfbert now draws. All parts take about ten hours
of one core. `cost`, `time` and `mini` are timed, and must run alone.
"""

import argparse
import functools
import itertools
import json
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any

import commands
import ladder
import muon_cost
import tuned_peer
from equal_time import EqualTime
from scratch_runs import ScratchRuns
from study import Corpus, Results, Settings, as_flags, timed

PARTS = ("ladder", "optimizers", "phases", "tokens", "defaults", "cost", "time", "mini")
SEEDS = (0, 1)
# A larger batch needs more tokens, but less time for each. Muon takes too much of a step at a batch of 8.
OUR_TIMED_BATCHES, PEERS_TIMED_BATCHES = (16, 32), (8, 16)
TOKENS_APART = 250_000
# A share of the tokens, a length and a batch size. The first changes nothing.
FIRST_PHASES = ((0.2, 64, 16), (0.2, 16, 64), (0.5, 32, 32), (0.2, 64, 4), (0.2, 16, 16))
UNFLAGGED = ("tiny", "modern-tiny")


class Study:
    def __init__(self, corpus: Corpus, results: Results) -> None:
        self.corpus, self.results = corpus, results
        self.ours, self.peer = ScratchRuns(corpus, results), tuned_peer.TunedPeer(corpus, results)

    def phases(self) -> list[Settings]:
        """What the recipe gains by beginning on shorter sequences, on smaller batches, or on both."""
        recipe = ladder.climb(self.ours).recipe | {"total_batch_size": 16}
        runs = [recipe | {"first_phase": phase} for phase in FIRST_PHASES]
        return [{"first_phase": run["first_phase"], "loss": self.ours.loss(run)} for run in runs]

    def tokens(self) -> dict[str, Any]:
        """Ever longer runs of the recipe, each with its own decay, until one is as good as the peer's."""
        peer, recipe = self.peer.tuned(), ladder.climb(self.ours).recipe
        curves = [self.peer.curve(peer | {"seed": seed}) for seed in SEEDS]
        goal = statistics.fmean(curve["held_out_loss"][-1] for curve in curves)
        losses: dict[int, list[float]] = {}
        for tokens in itertools.count(recipe["tokens"], recipe["tokens"]):
            losses[tokens] = [self.ours.loss(recipe | {"tokens": tokens} | _seed(seed)) for seed in SEEDS]
            if len(losses) > 1 and statistics.fmean(losses[tokens]) <= goal:
                break
        (fewer, above), (more, below) = [(tokens, statistics.fmean(losses[tokens])) for tokens in losses][-2:]
        needed = fewer * (more / fewer) ** ((above - goal) / (above - below))  # The loss is near linear in their log.
        found = {"goal": round(goal, 4), "peer": peer, "peer_curves": curves, "recipe": recipe, "losses": losses}
        return found | {"tokens_needed": round(needed, -4), "share_of_peers": round(needed / tuned_peer.TOKENS, 3)}

    def time(self) -> dict[str, Any]:
        """Whole commands on all cores. tfbert starts from raw text and an empty cache, and the peer from token ids."""
        race = self.tokens()
        ours = [self.reaching(race, batch) for batch in OUR_TIMED_BATCHES]
        peers = [race["peer"] | {"total_batch_size": batch} for batch in PEERS_TIMED_BATCHES]
        layouts = [settings | {"workers": workers} for settings in ours for workers in (1, len(commands.CORES))]
        return {
            "machine": commands.machine(),
            "transformers": [*map(self._time_peer, peers)],
            "tfbert": [*map(self._time_ours, layouts)],
        }

    def reaching(self, race: dict[str, Any], batch: int) -> Settings:
        """The shortest run of the recipe with that batch that is as good as the peer's."""
        settings = self.ours.at_best_rate(race["recipe"] | {"total_batch_size": batch})
        lengths = itertools.count(math.ceil(race["tokens_needed"] / TOKENS_APART) * TOKENS_APART, TOKENS_APART)
        runs = (settings | {"tokens": tokens} for tokens in lengths)
        return next(run for run in runs if self.ours.loss(run) <= race["goal"])

    def _time_peer(self, settings: Settings) -> dict[str, Any]:
        def run() -> dict[str, Any]:
            output, seconds = timed(self.peer.command(settings))
            return {"loss": json.loads(output)["held_out_loss"][-1], "seconds": seconds}

        return settings | self.results.of_run(" ".join(["timed transformers", *as_flags(settings)]), run)

    def _time_ours(self, settings: Settings) -> dict[str, Any]:
        def run() -> dict[str, Any]:
            with tempfile.TemporaryDirectory() as folder:
                flags = [*self.ours.flags(settings), "--cache-dir", folder, "--output", f"{folder}/run"]
                output, seconds = timed(commands.tfbert("pretrain", *flags))
            return {"loss": round(json.loads(output)["loss"], 4), "seconds": seconds}

        return settings | self.results.of_run(" ".join(["timed tfbert", *as_flags(settings)]), run)

    def defaults(self) -> dict[str, Any]:
        """One epoch of each tiny preset, with no flag but the files."""
        return {
            model: self.results.of_run(f"tfbert --model {model}", functools.partial(self._unflagged, model))
            for model in UNFLAGGED
        }

    def _unflagged(self, model: str) -> dict[str, Any]:
        files = as_flags({"train": self.corpus.train, "eval": self.corpus.held_out, "vocab": self.corpus.vocab})
        with tempfile.TemporaryDirectory() as folder:
            scores = json.loads(commands.run(commands.tfbert("pretrain", "--model", model, *files, "--output", folder)))
            settings = json.loads(Path(folder, "run.json").read_text())["task_defaults"]
        return {"settings": settings, "mlm_loss": round(scores["mlm_loss"], 4)}


def _seed(seed: int) -> Settings:
    """Seed 0 is the default, so those runs are the ladder's."""
    return {"seed": seed} if seed else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", nargs="+", required=True, help="Its last documents are held out.")
    parser.add_argument("--sst2", type=Path, help="For mini: a folder with train.tsv and dev.tsv.")
    parser.add_argument("--banking77", type=Path, help="For mini: its train.csv.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results/convergence.json")
    options = parser.parse_args()
    if "mini" in options.parts and not (options.sst2 and options.banking77):
        parser.error("The part mini needs --sst2 and --banking77.")
    study = Study(Corpus(options.corpus, commands.WORK / "convergence"), Results(options.output))
    parts = {
        "ladder": lambda: ladder.climb(study.ours).rows,
        "optimizers": lambda: ladder.compare_optimizers(study.ours),
        "phases": study.phases,
        "tokens": study.tokens,
        "defaults": study.defaults,
        "cost": lambda: muon_cost.measure(study.corpus),
        "time": study.time,
        "mini": lambda: EqualTime(study.corpus, study.results, options.sst2, options.banking77).compare(),
    }
    for part in options.parts:
        study.results.update(**{part: parts[part]()})


if __name__ == "__main__":
    main()
