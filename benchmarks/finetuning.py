"""Races whole fine-tuning commands, from a CSV to a scored and saved model: tfbert against transformers' Trainer.

python benchmarks/finetuning.py --data DATA     # DATA holds banking77/ and glue/SST-2/

Both make equally many passes over the same rows with the same batch size and rate, and score the same test file once.
tfbert gets no flag for speed, and starts with an empty cache, so it tokenizes and compiles. The commands take turns of
a few seconds, so that a machine whose speed drifts treats them alike, and a command's time is the sum of its turns.
"""

import argparse
import contextlib
import csv
import json
import os
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import commands
import rivals
from turns import exit_on_sigterm, spread

from tfbert.modeling import ModelFolder

RESULTS = Path(__file__).parent / "results/finetuning.json"
PEER = Path(__file__).parent / "peers/classify_with_transformers.py"
BATCH = 32
TURN = 4.0  # Seconds.


class Race(NamedTuple):
    model: str
    train: str
    test: str
    rows: int  # So many of the training file's are drawn.
    epochs: int
    learning_rate: float


RACES = {
    "banking77": Race(
        "sentence-transformers/all-MiniLM-L6-v2", "banking77/train.csv", "banking77/test.csv", 10_003, 3, 3e-4
    ),
    "sst2": Race("answerdotai/ModernBERT-base", "glue/SST-2/train.tsv", "glue/SST-2/dev.tsv", 2560, 1, 5e-5),
}


def write_csv(source: Path, target: Path, count: int | None = None) -> Path:
    """A table of texts and labels, or a sample of its rows, as a CSV with those names."""
    dialect: dict[str, Any] = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if source.suffix == ".tsv" else {}
    with source.open(newline="", encoding="utf-8") as file:
        _, *rows = csv.reader(file, **dialect)
    with target.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *random.Random(0).sample(rows, count or len(rows))])
    return target


class Runner:
    """A command that runs only during its turns. It prints its scores as its last line."""

    def __init__(self, command: Sequence[object], log: Path) -> None:
        self.seconds = 0.0
        self._command = [*map(str, command)]
        self._log = log
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return not self._process or self._process.returncode is None

    def take_turn(self) -> None:
        began = time.perf_counter()
        if self._process:
            os.killpg(self._process.pid, signal.SIGCONT)
        else:
            with self._log.with_suffix(".out").open("w") as out, self._log.open("w") as log:
                self._process = subprocess.Popen(self._command, stdout=out, stderr=log, start_new_session=True)
        try:
            if self._process.wait(TURN):
                raise SystemExit(f"{' '.join(self._command)} failed:\n{self._log.read_text()[-3000:]}")
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGSTOP)
        self.seconds += time.perf_counter() - began

    def accuracy(self) -> float:
        return json.loads(self._log.with_suffix(".out").read_text().splitlines()[-1])["accuracy"]

    def close(self) -> None:
        if self._process and self.is_running:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def run_round(race: Race, data: Path, seed: int) -> dict[str, dict[str, float]]:
    """Each trainer's seconds and accuracy."""
    model = ModelFolder.find(race.model).path  # Downloaded beforehand, and neither asks the network.
    tuning = [f"{name}={value}" for name, value in rivals.PEERS["transformers"].environment().items()]
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        work = Path(name)
        flags = ["--init-from", model, "--train", write_csv(data / race.train, work / "train.csv", race.rows)]
        flags += ["--eval", write_csv(data / race.test, work / "test.csv"), "--seed", seed, "--epochs", race.epochs]
        flags += ["--total-batch-size", BATCH, "--learning-rate", race.learning_rate]
        trainers = {
            "tfbert": commands.tfbert("finetune", "classify", "--no-keep-best", "--cache-dir", work / "cache"),
            "transformers": ["env", *tuning, rivals.python_of("transformers"), PEER],
        }
        runners = {
            name: Runner([*command, *flags, "--output", work / name], work / f"{name}.log")
            for name, command in trainers.items()
        }
        for runner in runners.values():
            stack.callback(runner.close)
        while running := [runner for runner in runners.values() if runner.is_running]:
            for runner in running:
                runner.take_turn()
        return {name: {"seconds": runner.seconds, "accuracy": runner.accuracy()} for name, runner in runners.items()}


def summary(rounds: list[dict[str, dict[str, float]]]) -> dict[str, Any]:
    ratios = [found["transformers"]["seconds"] / found["tfbert"]["seconds"] for found in rounds]
    by_trainer = {
        name: {figure: [round(found[name][figure], 1) for found in rounds] for figure in figures}
        for name, figures in rounds[0].items()
    }
    return by_trainer | {"times_as_fast": spread(ratios, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--races", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="Each is a round.")
    parser.add_argument("--model", help="In place of the race's own.")
    parser.add_argument("--rows", type=int, help="In place of the race's own number.")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    exit_on_sigterm()
    for name in options.races:
        race = RACES[name]._replace(model=options.model or RACES[name].model, rows=options.rows or RACES[name].rows)
        rounds = []
        for seed in options.seeds:
            rounds.append(run_round(race, options.data, seed))
            print(name, f"seed {seed}", rounds[-1], flush=True)
        entry = {"race": race._asdict(), "seeds": options.seeds, "machine": commands.machine(), **summary(rounds)}
        commands.update_json(options.results, {f"{name}, {race.model}, {race.rows} rows": entry})


if __name__ == "__main__":
    main()
