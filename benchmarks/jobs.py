"""Fine-tunes BERT-tiny without tuning flags, beside transformers, and as a student. It keeps the scores.

python benchmarks/jobs.py --data DATA [JOB...]
"""

import argparse
import csv
import json
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from commands import WORK, run, tfbert, update_json

from tfbert.run_folder import is_score

RESULTS = Path(__file__).parent / "results/jobs.json"
PEER = Path(__file__).parent / "peers/label_with_transformers.py"
TINY, TEACHER = "google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"
FILES = {
    "sst2": ("classify", "glue/SST-2/train.tsv", "glue/SST-2/dev.tsv"),
    "stsb": ("classify --regression", "glue/STS-B/train.tsv", "glue/STS-B/dev.tsv"),
    "wnut17": ("tag", "wnut17/wnut17train.conll", "wnut17/emerging.dev.conll"),
    "emotions": (
        "classify --multi-label --text-column 1 --label-column 2",
        "goemotions/train.tsv",
        "goemotions/dev.tsv",
    ),
    "spans": ("tag", "prodigy-ner/fashion_brands_training.jsonl", "prodigy-ner/fashion_brands_eval.jsonl"),
}
PEER_EPOCHS = {"emotions": 3, "spans": 20}  # No fewer than those of tfbert's defaults.
Scores = dict[str, Any]


def finetuned(*arguments: object, output: Path | None = None) -> Scores:
    with tempfile.TemporaryDirectory() as folder:
        scores = json.loads(run(tfbert("finetune", *arguments, "--output", output or f"{folder}/run")))
    return {name: value for name, value in scores.items() if is_score(name) or name == "step"}


def files_of(job: str, data: Path) -> list[object]:
    return ["--init-from", TINY, "--train", data / FILES[job][1], "--eval", data / FILES[job][2]]


def banking77(data: Path, model: str = TINY, *flags: object, output: Path | None = None) -> Scores:
    split = ["--train", data / "banking77/train.csv", "--hold-out", 0.1]
    return finetuned("classify", "--init-from", model, *split, *flags, output=output)


def teacher(data: Path, seed: int) -> Scores:
    """Its run is kept, for the students."""
    return banking77(data, TEACHER, "--seed", seed, output=WORK / f"teacher-{seed}")


def student(data: Path, seed: int, *flags: object) -> Scores:
    """With its teacher's seed, it holds out the same texts."""
    teacher(data, seed)
    return banking77(data, TINY, "--seed", seed, "--teacher", WORK / f"teacher-{seed}", *flags)


def few_labels(data: Path, seed: int) -> Scores:
    """1,000 texts keep their labels, 2,000 are held out, and the other 7,003 are there for a student to read."""
    with (data / "banking77/train.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    random.Random(seed).shuffle(rows)
    (folder := WORK / f"few-labels-{seed}").mkdir(parents=True, exist_ok=True)
    parts = {
        "labelled": rows[:1000],
        "held-out": rows[1000:3000],
        "unlabelled": [[text, ""] for text, _ in rows[3000:]],
    }
    for name, part in parts.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *part])
    flags = ["classify", "--train", folder / "labelled.csv", "--eval", folder / "held-out.csv", "--seed", seed]
    taught = ["--teacher", folder / "teacher", "--train", folder / "unlabelled.csv"]
    return {
        "alone": finetuned(*flags, "--init-from", TINY)["accuracy"],
        "teacher": finetuned(*flags, "--init-from", TEACHER, output=folder / "teacher")["accuracy"],
        "student": finetuned(*flags, "--init-from", TINY, *taught)["accuracy"],
    }


def with_tfbert(job: str) -> Callable[..., Scores]:
    return lambda data, seed: finetuned(*FILES[job][0].split(), *files_of(job, data), "--seed", seed)


def with_transformers(job: str) -> Callable[..., Scores]:
    def train(data: Path, seed: int, *flags: object) -> Scores:
        usual = ["--seed", seed, "--epochs", PEER_EPOCHS[job], "--learning-rate", 3e-4]
        return json.loads(run([sys.executable, PEER, job, *files_of(job, data), *usual, *flags]))

    return train


JOBS: dict[str, Callable[..., Scores]] = {
    "banking77": lambda data, seed, *flags: banking77(data, TINY, "--seed", seed, *flags),
    **{job: with_tfbert(job) for job in FILES},
    **{f"{job}-transformers": with_transformers(job) for job in PEER_EPOCHS},
    "teacher": teacher,
    "student": student,
    "few-labels": few_labels,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--data", type=Path, required=True, help="A folder as for TFBERT_TEST_DATA.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--flags", default="", help="More, for banking77, a student or transformers.")
    options = parser.parse_args()
    for job in options.jobs or JOBS:
        for seed in options.seeds:
            scores = JOBS[job](options.data, seed, *options.flags.split())
            key = " ".join([job, *options.flags.split(), f"seed {seed}"])
            print(key, scores, flush=True)
            update_json(RESULTS, {key: {name: round(value, 2) for name, value in scores.items()}})


if __name__ == "__main__":
    main()
