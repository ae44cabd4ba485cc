"""How tfbert scales: padding and planning of large batches, two ranks, and a slow link.

Run it with nothing else running. It needs Horovod and two cores, and the slow link needs root and tc.

    python benchmarks/scaling.py --corpus wikipedia/ --output scaling.json
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import commands
import link
import numpy as np
from turns import Contender, exit_on_sigterm, spread

from tfbert.config import BatchSettings, PretrainSettings
from tfbert.data import Buckets, Plan
from tfbert.data.dataset import make_layout
from tfbert.modeling import BertConfig
from tfbert.storage.paths import find_files
from tfbert.tasks import Pretraining
from tfbert.tasks.pretraining.model import PretrainingModel
from tfbert.text import Vocabulary

TWO_CORES = commands.CORES[:2]
ROUNDS = 7
UNLIMITED = 1e10  # Bytes a second, of a link.


def padding(corpus: list[Path], work: Path) -> dict[str, Any]:
    """Counted over a whole epoch, at length 128 and a total batch of 256."""
    vocabulary, result = Vocabulary.from_file(commands.bert_vocabulary()), {}
    texts = {"paragraphs": [commands.write_paragraphs(work / "paragraphs.jsonl", corpus)], "documents": corpus}
    for (name, paths), (batching, ranks) in itertools.product(
        texts.items(), [("pad", 1), ("bucket", 1), ("pack", 1), ("pack", 8)]
    ):
        examples = Pretraining(PretrainSettings(nsp=False)).examples(paths, vocabulary, 128, 0, str(commands.WORK))
        buckets = Buckets.for_lengths(examples.histogram, BatchSettings(total_batch_size=256, batching=batching), 128)
        layout, positions = make_layout(examples, buckets, ranks, 1, 0), np.zeros(2)
        for batch in itertools.islice(Plan(examples.lengths, buckets, 0).batches(), buckets.steps_per_epoch):
            for share in (layout.share(batch, rank) for rank in range(ranks)):
                positions += [share.get(key, share["input_ids"]).size for key in ("packed_tokens", "packed_rows")]
        shares = (1 - sum(buckets.tokens) / positions).round(4).tolist()
        result[f"{name}, {batching}, {ranks} rank(s)"] = dict(zip(("padding", "in_attention"), shares, strict=True))
    return result


def planning(corpus: list[Path], work: Path) -> dict[str, Any]:
    """What every rank spends on the plan, for ten million sequences of random lengths in 8 buckets."""
    lengths, result = np.random.default_rng(0).integers(5, 129, 10**7, np.int32), {}
    for total, steps in ((32, 4096), (256, 1024), (65_536, 64)):
        buckets = Buckets.for_lengths(
            np.bincount(lengths), BatchSettings(total_batch_size=total, batching="bucket"), 128
        )
        batches, began = Plan(lengths.take, buckets, 0).batches(), time.process_time()
        next(batches)
        first = time.process_time()
        sequences = sum(len(batch.ids) for batch in itertools.islice(batches, steps))
        seconds = time.process_time() - first
        result[f"batch of {total:,}"] = {
            "cpu_seconds_to_the_first_batch": round(first - began, 2),
            "cpu_milliseconds_a_step": round(1e3 * seconds / steps, 2),
            "cpu_microseconds_a_sequence": round(1e6 * seconds / sequences, 2),
        }
    return result


def _pretraining(corpus: list[Path], work: Path, batch: int, accumulate: int | str) -> list[object]:
    command = ["pretrain", "--train", commands.write_paragraphs(work / "paragraphs.jsonl", corpus), "--no-nsp"]
    command += ["--model", "mini", "--learning-rate", 1e-3, *commands.AS_BERT, "--vocab", commands.bert_vocabulary()]
    command += ["--cache-dir", commands.WORK, "--log-every", 1]
    command += ["--num-buckets", 1]  # The log would not tell of a step in which only the other rank compiles a shape.
    return [*command, "--total-batch-size", batch, "--batching", "pack", "--accumulate", accumulate, "--steps", 100_000]


def _a_step(lines: list[dict[str, Any]]) -> dict[str, float]:
    """Medians, without the steps that compile or that count the pause before a turn as their own time."""
    parts = ("input_seconds", "compute_seconds", "communication_seconds")
    steady = [line for line in lines if not line["new_shapes"] and sum(map(line.get, parts)) < 1.05 * line["seconds"]]
    return {part: round(statistics.median(line[part] for line in steady), 3) for part in ("seconds", *parts)}


def two_ranks(corpus: list[Path], work: Path, versions: dict[str, Path]) -> dict[str, Any]:
    command, pairs = _pretraining(corpus, work, 256, "auto"), {}
    with contextlib.ExitStack() as stack:
        for name, checkout in versions.items():
            pairs[name] = []
            for count, flags in ((1, []), (2, ["--workers", 2, "--comm-backend", "horovod"])):
                folder = work / f"{name}-{count}"
                job = commands.tfbert(*command, *flags, "--output", folder, cores=TWO_CORES[:count])
                pairs[name].append(stack.enter_context(Contender(["env", "--chdir", checkout, *job], folder)))
            for rank, core in zip(pairs[name][1].children(), TWO_CORES, strict=True):
                for thread in os.listdir(f"/proc/{rank}/task"):
                    os.sched_setaffinity(int(thread), [core])
        rounds = [{name: two.turn(2) / one.turn(1) for name, (one, two) in pairs.items()} for _ in range(ROUNDS)]
    return {
        name: {
            "ratio": spread([ratios[name] for ratios in rounds], 2),
            "one_rank": spread(one.rates),
            "two_ranks": spread(two.rates),
            "a_step_of_two_ranks": _a_step(two.lines),
        }
        for name, (one, two) in pairs.items()
    }


class _OverALink:
    """Two ranks whose link can be so slow that carrying the gradient takes half as long as computing a step."""

    def __init__(self, job: Contender) -> None:
        self._job = job
        self._ranks = job.children()[1:]  # The first only holds a namespace.
        job.turn(4)
        self._seconds = _a_step(job.lines)["compute_seconds"] / 2
        vocabulary = Vocabulary.from_file(commands.bert_vocabulary())
        self._rate = (
            4 * PretrainingModel(BertConfig.preset("mini", len(vocabulary)), False).count_params() / self._seconds
        )
        self._fast: list[dict[str, Any]] = []
        self._slow: list[dict[str, Any]] = []
        self._hidden: list[float] = []

    def round(self) -> None:
        fast, slow = self._steps(UNLIMITED), self._steps(self._rate)
        seconds_a_token = statistics.median(line["seconds"] / line["tokens"] for line in fast)
        added = statistics.median(line["seconds"] - seconds_a_token * line["tokens"] for line in slow)
        self._hidden.append(1 - added / self._seconds)
        self._fast += fast
        self._slow += slow

    def _steps(self, rate: float) -> list[dict[str, Any]]:
        link.shape(self._ranks, rate)
        before = len(self._job.lines)
        self._job.turn(3)
        return [line for line in self._job.lines[before:] if not line["new_shapes"]]

    def summary(self) -> dict[str, Any]:
        return {
            "megabits_a_second": round(8 * self._rate / 1e6),
            "seconds_to_carry_the_gradient": round(self._seconds, 3),
            "share_of_those_that_a_step_does_not_grow_by": spread(self._hidden, 2),
            "a_step_without_a_limit": _a_step(self._fast),
            "a_step_with_the_limit": _a_step(self._slow),
        }


def slow_link(corpus: list[Path], work: Path, versions: dict[str, Path]) -> dict[str, Any]:
    """Each rank has one micro-batch, of 64 sequences."""
    command, jobs = _pretraining(corpus, work, 128, 1), {}
    with contextlib.ExitStack() as stack:
        for name, checkout in versions.items():
            job = link.linked(["env", "--chdir", checkout, *commands.tfbert(*command, "--output", work / name)])
            jobs[name] = _OverALink(stack.enter_context(Contender(job, work / name)))
        for _, job in itertools.product(range(ROUNDS), jobs.values()):
            job.round()
    return {name: job.summary() for name, job in jobs.items()}


def main() -> None:
    versions = {"now": Path(__file__).resolve().parents[1]}
    parts = {part.__name__: part for part in (padding, planning)} | {
        "two_ranks": functools.partial(two_ranks, versions=versions),
        "slow_link": functools.partial(slow_link, versions=versions),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", nargs="+", required=True, help="Text or JSON Lines, with a paragraph a line.")
    parser.add_argument("--output", type=Path, required=True, help="Parts that it holds and that are not run stay.")
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--before", type=Path, help="Another checkout, whose ranks take turns with this one's.")
    arguments = parser.parse_args()
    if arguments.before:
        versions["before"] = arguments.before
    exit_on_sigterm()
    commands.WORK.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts:
        with tempfile.TemporaryDirectory(dir=commands.WORK) as work:
            result = parts[name](find_files(arguments.corpus), Path(work))
        commands.update_json(arguments.output, {name: result | {"machine": commands.machine()}})
        print(name, json.dumps(result, indent=2), flush=True)


if __name__ == "__main__":
    main()
