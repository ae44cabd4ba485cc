"""Classifiers to act on: few labels beside SetFit and a frozen model, calibration, and the bound of --max-error.

    python benchmarks/few_labels.py --data DATA [JOB...]

DATA is as for jobs.py. Every score is that of a test file, which chooses nothing. Each command has one core and an
empty cache, and its time is the seconds of CPU that it takes. A job that the results hold already is not run again.
"""

import argparse
import functools
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import commands
import numpy as np
import pandas
from jobs import FILES, TEACHER, TINY
from rivals import python_of
from study import Results, with_cpu_seconds

from tfbert.scoring import abstention

PEER = Path(__file__).parent / "peers/few_shot.py"
SHOTS, MORE_ROWS, MAX_ERROR, SPLITS, LEFT_OUT = 8, 200, 0.05, 200, 17
KEPT = ("accuracy", "calibration_error", "coverage", "answered_error")
Scores = dict[str, Any]


class Trial:
    """A data set, from which a seed draws the labelled rows."""

    def __init__(self, data: Path, name: str, seed: int) -> None:
        self.seed = seed
        self.folder = commands.WORK / "few-labels" / f"{name}-{seed}"
        self.folder.mkdir(parents=True, exist_ok=True)
        train, self.test = (_read(data / path) for path in FILES[name][1:])
        self.dev = (data / FILES[name][1]).with_stem("dev")
        self.train = train.sample(frac=1, random_state=seed)
        self.few = self.train.groupby("label").head(SHOTS)
        self.others = self.train.drop(self.few.index)

    def file(self, name: str, rows: pandas.DataFrame) -> Path:
        rows.to_csv(path := self.folder / f"{name}.csv", index=False)
        return path

    def finetune(self, name: str, rows: pandas.DataFrame, *flags: object, start: str = TEACHER) -> Scores:
        """Leaves the run in the folder, under that name."""
        run, cache = self.folder / name, self.folder / "cache"
        for folder in (run, cache):
            shutil.rmtree(folder, ignore_errors=True)
        given = ["--init-from", start, "--train", self.file(name, rows), "--seed", self.seed, "--cache-dir", cache]
        _, seconds = with_cpu_seconds(commands.tfbert("finetune", "classify", *given, *flags, "--output", run))
        scores = json.loads(commands.run(commands.tfbert("evaluate", run, "--eval", self.file("test", self.test))))
        return {name: scores[name] for name in KEPT if name in scores} | {"cpu_seconds": seconds}


def _read(path: Path) -> pandas.DataFrame:
    dialect = {"sep": "\t", "quoting": 3} if path.suffix == ".tsv" else {}
    return pandas.read_csv(path, header=0, names=["text", "label"], dtype=str, keep_default_na=False, **dialect)


def few(trial: Trial) -> Scores:
    return trial.finetune("few", trial.few)


def peer(way: str, trial: Trial) -> Scores:
    files = ["--train", trial.file(way, trial.few), "--test", trial.file(f"{way}-test", trial.test)]
    command = [python_of("setfit"), PEER, way, "--init-from", TEACHER, *files, "--seed", trial.seed]
    return with_cpu_seconds(command)[0]


def unlabelled(trial: Trial) -> Scores:
    return trial.finetune("unlabelled", trial.few, "--unlabelled", trial.file("pool", trial.others[["text"]]))


def at_random(trial: Trial) -> Scores:
    return trial.finetune("random", pandas.concat([trial.few, trial.others.head(MORE_ROWS)]))


def selected(trial: Trial) -> Scores:
    if not (trial.folder / "few/model").exists():
        few(trial)
    pool = trial.file("numbered", trial.others[["text"]].reset_index(names="id"))
    chosen = commands.run(commands.tfbert("select", trial.folder / "few", "--input", pool, "--count", MORE_ROWS))
    ids = [int(json.loads(line)["id"]) for line in chosen.splitlines()]
    return trial.finetune("selected", pandas.concat([trial.few, trial.others.loc[ids]]))


def held_out(trial: Trial) -> Scores:
    return trial.finetune("held-out", trial.train, "--hold-out", 0.1, start=TINY)


def with_dev(trial: Trial) -> Scores:
    """SST-2's dev file has sentences, as its test has. Its training file has parts of sentences."""
    return trial.finetune("dev", trial.train, "--eval", trial.file("dev-rows", _read(trial.dev)), start=TINY)


def bounded(trial: Trial) -> Scores:
    scores = trial.finetune("bounded", trial.train, "--hold-out", 0.1, "--max-error", MAX_ERROR, start=TINY)
    return scores | _over_splits(trial)


def _over_splits(trial: Trial) -> Scores:
    """Many times, a cut-off is found on a random half of the test, and tried on the other half and on the whole."""
    answers = _answers(trial.folder / "bounded", trial.file("test", trial.test))
    half = len(trial.test) // 2
    random = np.random.default_rng(trial.seed)
    tried = []
    for _ in range(SPLITS):
        parts = np.split(random.permutation(len(trial.test)), [round(half * (1 - abstention.RESERVED_SHARE)), half])
        choosing, reserved, others = map(answers.only, parts)
        cut_off = abstention.find_cut_off(choosing, reserved, MAX_ERROR)
        tried.append(cut_off.scores(others) | {"error_on_all": cut_off.scores(answers)["answered_error"]})
    splits = pandas.DataFrame(tried)
    held = 100 * (splits <= 100 * MAX_ERROR).mean()
    within = {"splits_within_bound": held.answered_error, "splits_within_bound_on_all": held.error_on_all}
    return within | dict(splits.mean().add_prefix("splits_"))


def _answers(run: Path, test: Path) -> abstention.Answers:
    from scipy import special

    from tfbert.commands.evaluate import open_held_out
    from tfbert.commands.models import open_trained

    trained = open_trained(str(run), {})
    model = trained.task.model(trained.folder.config)
    trained.folder.load_whole(model)
    examples = open_held_out(trained, [str(test)]).examples
    columns = []
    for ids in np.array_split(np.arange(examples.histogram.sum()), 50):
        batch = examples.load(ids, int(examples.lengths(ids).max()), 0)
        outputs = model({name: batch[name] for name in ("input_ids", "attention_mask", "token_type_ids")})
        probabilities = special.softmax(outputs["logits"], 1)
        columns.append((probabilities.max(1), outputs["distance"], probabilities.argmax(1) != batch["label"]))
    return abstention.Answers(*map(np.concatenate, zip(*columns, strict=True)))


def left_out(trial: Trial) -> Scores:
    """Each other intent has 32 texts to train on and 20 held out. Shares of the test's texts answered, in percent."""
    unknown = trial.train.label.drop_duplicates().sort_values().sample(LEFT_OUT, random_state=trial.seed)
    known = trial.train[~trial.train.label.isin(unknown)]
    place = known.groupby("label").cumcount()
    flags = ["--eval", trial.file("held-out", known[place.between(32, 51)]), "--max-error", MAX_ERROR]
    given = ["--init-from", TEACHER, "--train", trial.file("known", known[place < 32]), "--seed", trial.seed]
    shutil.rmtree(run := trial.folder / "left-out", ignore_errors=True)
    commands.run(commands.tfbert("finetune", "classify", *given, *flags, "--output", run))
    printed = commands.run(commands.tfbert("predict", run, "--input", trial.file("texts", trial.test[["text"]])))
    answers = pandas.DataFrame(map(json.loads, printed.splitlines()))
    is_unknown = trial.test.label.isin(unknown)
    is_answered = ~answers.abstain
    as_many = answers.score[~is_unknown].nlargest((is_answered & ~is_unknown).sum()).min()
    return {
        "coverage": 100 * is_answered[~is_unknown].mean(),
        "answered_error": 100 * (answers.label != trial.test.label)[is_answered & ~is_unknown].mean(),
        "unknown_answered": 100 * is_answered[is_unknown].mean(),
        "unknown_answered_by_probability": 100 * (answers.score[is_unknown] >= as_many).mean(),
    }


_BESIDE_PEERS = {"few": few, "frozen": functools.partial(peer, "frozen"), "setfit": functools.partial(peer, "setfit")}
JOBS: dict[str, Callable[[Trial], Scores]] = {
    **{f"{data}-{name}": job for data in ("banking77", "sst2") for name, job in _BESIDE_PEERS.items()},
    "banking77-unlabelled": unlabelled,
    "banking77-random": at_random,
    "banking77-selected": selected,
    "banking77-bounded": bounded,
    "banking77-left-out": left_out,
    "sst2-held-out": held_out,
    "sst2-dev": with_dev,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--core", type=int, default=commands.CORES[-1])
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results/few_labels.json")
    options = parser.parse_args()
    os.sched_setaffinity(0, [options.core])
    results = Results(options.output)
    results.update(machine=commands.machine())

    def measured(job: str, seed: int) -> Scores:
        scores = JOBS[job](Trial(options.data, job.split("-")[0], seed))
        return {name: round(float(value), 3) for name, value in scores.items()}

    for seed in options.seeds:
        for job in options.jobs or JOBS:
            results.of_run(f"{job} seed {seed}", functools.partial(measured, job, seed))


if __name__ == "__main__":
    main()
