"""Times a run's steps with its folder on the disk, and in a bucket whose every answer comes late.

python benchmarks/storage.py --corpus wikipedia/ --model tiny --steps 600 --checkpoint-every 200

It needs SeaweedFS's `weed` on the PATH. The server and its proxy share the machine's cores with the run.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from commands import bert_vocabulary, machine, run, tfbert, update_json

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.storage.server import BUCKET, Proxy, client_of, environment_for, s3_server

RESULTS = Path(__file__).parent / "results/storage.json"
_WARM_UP = 20  # Steps.


def step_seconds(metrics: bytes) -> float:
    """The mean over all later steps, with those that save."""
    return statistics.fmean(json.loads(line)["step_seconds"] for line in metrics.splitlines()[_WARM_UP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--latency", type=float, default=0.2, help="Seconds.")
    parser.add_argument("--rounds", type=int, default=2)
    options, flags = parser.parse_known_args()  # Any other flags go to `pretrain`.
    found: dict[str, list[float]] = {"disk": [], "bucket": [], "disk, whole command": [], "bucket, whole command": []}
    with tempfile.TemporaryDirectory() as name:
        (server := Path(name, "server")).mkdir()
        with s3_server(server) as endpoint, Proxy(endpoint) as proxy:
            proxy.fault = lambda method, key: time.sleep(options.latency)
            os.environ.update(environment_for(proxy.endpoint))
            data = ["--train", options.corpus, "--vocab", bert_vocabulary(), "--cache-dir", f"{name}/cache", *flags]
            run(tfbert("pretrain", *data, "--steps", _WARM_UP, "--output", f"{name}/compiling"))
            for number in range(options.rounds):
                outputs = {"disk": f"{name}/{number}", "bucket": f"s3://{BUCKET}/{number}"}
                for kind in sorted(outputs, reverse=bool(number % 2)):
                    began, path = time.perf_counter(), f"{outputs[kind]}/metrics.jsonl"
                    run(tfbert("pretrain", *data, "--log-every", 1, "--output", outputs[kind]))
                    found[f"{kind}, whole command"].append(round(time.perf_counter() - began, 1))
                    metrics = Path(path).read_bytes() if kind == "disk" else client_of(endpoint).cat_file(path)
                    found[kind].append(round(step_seconds(metrics), 5))
                    print(found, flush=True)
    update_json(RESULTS, {"machine": machine(), " ".join([*flags, f"--latency {options.latency}"]): found})


if __name__ == "__main__":
    main()
