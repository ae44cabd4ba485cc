"""Trains on SciFact's pairs with tfbert and with sentence-transformers, and scores both on its test set.

python benchmarks/search_race.py --data DATA MODEL --learning-rate 3e-4 --epochs 10 --total-batch-size 128
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from commands import machine, read_lines, run, tfbert, update_json
from rivals import Peer

RESULTS = Path(__file__).parent / "results/search_race.json"
PEER = Path(__file__).parent / "peers/embed_with_sentence_transformers.py"
TUNED = os.environ | Peer("transformers").environment()


def measured(command: Sequence[object], environment: Mapping[str, str] = os.environ) -> tuple[str, dict[str, float]]:
    """The standard output, and the time and the memory of the whole command."""
    began = time.perf_counter()
    with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(map(str, command))} failed.")
    return output, {"seconds": time.perf_counter() - began, "peak_memory_mb": usage.ru_maxrss * 1024 / 1e6}


def with_tfbert(flags: list[object], folder: Path, extra: list[str], task: str = "embed") -> dict[str, float]:
    """Its cache is empty, so it prepares and compiles."""
    own = ["--cache-dir", folder / "cache", "--log-every", 1, "--output", folder / "model", *extra]
    _, found = measured(tfbert("finetune", task, *flags, *own))
    logged = read_lines(folder / "model/metrics.jsonl")
    return found | {"steps": len(logged), "training_seconds": sum(line["step_seconds"] for line in logged)}


def with_sentence_transformers(flags: list[object], folder: Path, extra: list[str]) -> dict[str, float]:
    output, found = measured([sys.executable, PEER, *flags, "--output", folder / "model", *extra], TUNED)
    return found | json.loads(output)


def main() -> None:
    trainers = {"tfbert": with_tfbert, "sentence-transformers": with_sentence_transformers}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True, help="A folder as for TFBERT_TEST_DATA.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--trainers", nargs="+", default=list(trainers))
    parser.add_argument("--flags", default="", help="More, for the one trainer that is named.")
    parser.add_argument("--no-scores", action="store_true", help="Only measure time and memory.")
    parser.add_argument("--output", type=Path, default=RESULTS)
    options, shared = parser.parse_known_args()  # Any other flags go to both.
    scifact, extra = options.data / "scifact", options.flags.split()
    for seed in options.seeds:
        flags = ["--init-from", options.model, "--train", scifact / "train-pairs.jsonl", "--max-length", 256]
        for name in options.trainers:
            with tempfile.TemporaryDirectory() as folder:
                found = trainers[name]([*flags, *shared, "--seed", seed], Path(folder), extra)
                if not options.no_scores:
                    found |= json.loads(run(tfbert("evaluate", f"{folder}/model", "--eval", scifact)))
            key = " ".join([options.model, name, *shared, *extra, f"seed {seed}"])
            print(key, found, flush=True)
            update_json(options.output, {"machine": machine(), key: {part: round(x, 2) for part, x in found.items()}})


if __name__ == "__main__":
    main()
