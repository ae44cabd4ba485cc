"""Fine-tunes published models on SST-2 with tfbert and with transformers, and compares scores and times.

python benchmarks/finetuning.py --data SST-2/ distilbert/distilroberta-base answerdotai/ModernBERT-base
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from commands import machine, read_lines, run, tfbert, update_json

RESULTS = Path(__file__).parent / "results/finetuning.json"
PEER = Path(__file__).parent / "peers/classify_with_transformers.py"


def with_tfbert(model: str, flags: list[object], extra: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        own = ["--no-keep-best", "--output", f"{folder}/run", "--cache-dir", f"{folder}/cache", *extra]
        scores = json.loads(run(tfbert("finetune", "classify", "--init-from", model, *flags, *own)))
        logged = read_lines(Path(folder, "run/metrics.jsonl"))
    speeds = sorted(line["tokens_per_second"] for line in logged)
    return {"accuracy": scores["accuracy"], "tokens_per_second": speeds[len(speeds) // 2]}


def with_transformers(model: str, flags: list[object], extra: list[str]) -> dict[str, float]:
    return json.loads(run([sys.executable, PEER, model, *flags]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", type=Path, required=True, help="A folder with train.tsv and dev.tsv.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--trainers", nargs="+", default=["tfbert", "transformers"])
    options, extra = parser.parse_known_args()  # Any other flags go to tfbert.
    trainers = {"tfbert": with_tfbert, "transformers": with_transformers}
    for model in options.models:
        for seed in options.seeds:
            flags = ["--train", options.data / "train.tsv", "--eval", options.data / "dev.tsv", "--seed", seed]
            flags += ["--steps", options.steps, "--total-batch-size", 32, "--learning-rate", 5e-5]
            for name in options.trainers:
                began = time.perf_counter()
                found = trainers[name](model, flags, extra) | {"seconds": time.perf_counter() - began}
                key = " ".join([model, name, *extra * (name == "tfbert"), f"{options.steps} steps, seed {seed}"])
                print(key, found, flush=True)
                update_json(RESULTS, {"machine": machine(), key: {part: round(x, 1) for part, x in found.items()}})


if __name__ == "__main__":
    main()
